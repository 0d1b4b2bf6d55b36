"""A bundle, loaded for scoring. Nothing here imports torch, and nothing in a bundle is run but ONNX operators."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import storage
from ccn_tasks.arrays import NUMPY
from ccn_tasks.bundle import runtime
from ccn_tasks.bundle.manifest import ENSEMBLE, MODEL, SUITE, damaged, input_name, read_checked, read_manifest, sha256
from ccn_tasks.data.arms import Arms
from ccn_tasks.data.encoding import Encoder
from ccn_tasks.data.values import Spelling
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.decision.scores import Engine, Expectations, PlainEngine, Request, Scoring
from ccn_tasks.errors import InputError
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor, make_law
from ccn_tasks.outcome.support import Support
from ccn_tasks.storage import Location

COMPILE_FROM = 2000  # rows; below this, compiling a utility costs more time than it saves


class Bundle(Predictor):
    """Answers as the model that was exported does: `predict`, `effect` and `decide`."""

    def __init__(self, manifest: dict[str, Any], graphs: dict[str, bytes], suite: bytes) -> None:
        self.manifest, self.graph, self.suite = manifest, graphs[MODEL], json.loads(suite)
        if members := manifest.get("ensemble"):
            self.teacher = Bundle(manifest | {"members": members, "ensemble": None}, {MODEL: graphs[ENSEMBLE]}, suite)
        self.encoder, self.support = Encoder.from_json(manifest["columns"]), Support.from_json(manifest["outcome"])
        self.arms, self.members = Arms.from_json(manifest["arms"]), Members(**manifest["members"])
        self.study = manifest["study"]
        # The suite as derived only repeats what the graph checks.
        self.edits = self.suite if sha256(suite) != manifest["derived_suite"] else None
        width = len(self.encoder.sources) + len(self.arms) * len(self.members.share)
        self.block = 4 if manifest["settings"]["architecture"] == "paper" else int(np.clip(2**19 // width, 1024, 8192))

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        found = runtime.run(self.graph, runtime.feeds(self.encoder, cells), self.block)
        laws = []
        for arm in range(len(self.arms)):
            names = (f"{part}_{arm}" for part in ("chance", "location", "scale"))
            chance, location, scale = (NUMPY.double(found.get(name, np.nan)) for name in names)
            laws.append(make_law(NUMPY, self.support, chance / chance.sum(1, keepdims=True), location, scale))
        return laws, found["supported"]

    def decide(self, data: Any, utility: Any = None, **options: Any) -> pd.DataFrame:
        """The scores, one row for each row of `data`. The options are the other fields of `Request`."""
        table = self.frame(data)
        return self.scoring(Request(utility, **options), len(table)).score_all(table)

    def scoring(self, request: Request, rows: int, spelling: Spelling | None = None) -> Scoring:
        """Ready to score a cohort of at least this many rows."""
        goal = request.goal(self.arms)
        engine: Engine = PlainEngine(self, goal)
        if goal.compilable and rows >= COMPILE_FROM:
            from ccn_tasks.bundle.compiling import compile_goal

            block = max(4, self.block // max(utility.work for utility in goal.utilities))
            engine = CompiledEngine(*compile_goal(self, self.graph, goal, choose=False), block)
        return Scoring(self, request, goal, engine, spelling, self.edits)

    def compile(self, path: Location, utility: Any = None) -> None:
        """Write one ONNX graph that goes from raw columns to the decision under this utility."""
        from ccn_tasks.bundle.compiling import compile_goal

        goal = Goal.of(self.arms, utility)
        if not goal.compilable:
            raise InputError("Only an expression can be compiled into a graph, but this utility is a Python function.")
        graph, _ = compile_goal(self, self.graph, goal, choose=True)
        runtime.session(graph)
        with storage.atomic_file(path) as scratch:
            scratch.write_bytes(graph)


@dataclass(frozen=True)
class CompiledEngine:
    graph: bytes
    added: dict[str, str]
    block: int

    def __call__(self, cells: Cells, columns: Columns) -> Expectations:
        inputs = {input_name(name): values for name, values in cells.items()}
        inputs |= {name: columns[column] for name, column in self.added.items()}
        return Expectations(*runtime.run(self.graph, inputs, self.block).values())


def load(bundle: Location) -> Bundle:
    """Open a bundle, from a folder or an fsspec URL, and check every graph against its hash."""
    manifest = read_manifest(bundle)
    try:
        graphs = {name: read_checked(bundle, manifest, name) for name in manifest["files"]}
        return Bundle(manifest, graphs, storage.read_bytes(storage.join(bundle, SUITE)))
    except FileNotFoundError:
        raise damaged(bundle, f"{SUITE} is missing") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise damaged(bundle, f"{SUITE} is not JSON ({error})") from None
    except (KeyError, TypeError) as error:
        raise damaged(bundle, f"its manifest lacks or misstates {error}") from None
