// Scores columns with a graph from `ccn compile`:  node decide.mjs decision.onnx columns.json
// columns.json maps each input to its values. A missing value is null.
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

ort.env.wasm.numThreads = 1;
const [graph, file] = process.argv.slice(2);
const session = await ort.InferenceSession.create(readFileSync(graph));
const columns = JSON.parse(readFileSync(file, "utf8"));

const feeds = {};
for (const { name, type } of session.inputMetadata) {
  const values = columns[name];
  const data = type === "string" ? values.map((v) => v ?? "") : Float64Array.from(values, (v) => v ?? NaN);
  feeds[name] = new ort.Tensor(type, data, [values.length]);
}
const { arm, gain, supported } = await session.run(feeds);
console.log(JSON.stringify({ arm: arm.data, gain: [...gain.data], supported: Array.from(supported.data, Boolean) }));
