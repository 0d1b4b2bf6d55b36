"""Speed and memory, each as a ratio from one run. Run it on an otherwise idle machine."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

import ccn_tasks
from benchmarks import peers, sets, simulations
from ccn_tasks import FCCN, load
from ccn_tasks.model.threads import one_thread

CCN = [sys.executable, "-m", "ccn_tasks"]
THRESHOLD = ["--utility", "y > 3", "--utility", "1:y > 7"]
FOREST = """
import sys, pandas as pd
from benchmarks.peers import causal_forest
table = pd.read_parquet(sys.argv[1])
causal_forest(table.iloc[:, :30].to_numpy(), table["treatment"].to_numpy(), table["outcome"].to_numpy())
"""
READ_AND_WRITE = """
import sys
from pyarrow import parquet
scores = next(parquet.ParquetFile(sys.argv[2]).iter_batches(65536))
with parquet.ParquetWriter(sys.argv[3], scores.schema, use_dictionary=["decision"]) as writer:
    for batch in parquet.ParquetFile(sys.argv[1], pre_buffer=False).iter_batches(65536):
        writer.write_batch(scores[: len(batch)])
"""
# A child starts with its parent's peak memory, so a small process in between does the measuring.
WATCH = """
import resource, subprocess, sys
try:
    subprocess.run(sys.argv[2:], check=True, capture_output=True, timeout=float(sys.argv[1]))
except subprocess.TimeoutExpired:
    pass
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _process(*command: object, limit: float = 1e6, **environment: str) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    start, watch = time.perf_counter(), [sys.executable, "-c", WATCH, limit, *command]
    peak = subprocess.check_output(list(map(str, watch)), env=os.environ | environment)
    return time.perf_counter() - start, float(peak)


def _ihdp(seed: int, **settings: object) -> FCCN:
    train = sets.trial("ihdp", seed, None).train
    return FCCN(device="cpu", **settings).fit(train.covariates, train.arm, train.y)


def _untidy(table: pd.DataFrame) -> pd.DataFrame:
    """IHDP's covariates, with two made heavy-tailed, two given gaps, and four turned into text."""
    table, names = table.copy(), table.columns
    table[names[:2]] = np.exp(3 * table[names[:2]])
    table[names[2:4]] = table[names[2:4]].mask(np.random.default_rng(0).random((len(table), 2)) < 0.1)
    for first, second in zip(names[6:10], names[10:14], strict=True):
        table[first] = np.array([f"level {k}" for k in range(6)])[(table[first] + 2 * table[second]).astype(int)]
    return table


def _other_models(columns: pd.Index) -> Iterator[tuple[str, FCCN]]:
    """Fits that call for several recipes, for many terms, and for each kind of outcome."""
    kinds = ("overlap", "heavy", "large")
    drawn, heavy, large = (simulations.simulate(kind, 0, columns=25).query("not test") for kind in kinds)
    y, rng = drawn["outcome"], np.random.default_rng(0)
    for title, table, outcome in (
        ("`overlap`", drawn, y),
        ("`heavy`", heavy, heavy["outcome"]),
        ("`large`", large, large["outcome"]),
        ("a binary outcome", drawn, y > 0),
        ("a skewed outcome with zeros", drawn, np.exp(y / 2) * (y + rng.standard_normal(len(y)) > 0)),
        ("counts", drawn, rng.poisson(np.exp(1 + y / 3))),
    ):
        yield title, FCCN(device="cpu").fit(table[columns], table["treatment"], outcome)


def ihdp_fit() -> dict[str, float]:
    """Seconds for one fit. The paper's set-up takes as long on every seed, so it runs once, amid twenty of ours."""
    _ihdp(0, steps=10)  # the imports
    ours = [_timed(partial(_ihdp, seed)) for seed in range(10)]
    paper = _timed(partial(_ihdp, 0, architecture="paper"))
    ours += [_timed(partial(_ihdp, seed)) for seed in range(10, 20)]
    return {"ours": float(np.mean(ours)), "paper": paper}


def large_fit() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        drawn = simulations.simulate("large", 0, 1_000_000, 30)[:1_000_000]
        drawn.iloc[:, :32].to_parquet(table := Path(folder, "table.parquet"))
        roles = ["--treatment", "treatment", "--outcome", "outcome", "--device", "cpu"]
        ours, peak = _process(*CCN, "fit", table, *roles, "-o", Path(folder, "bundle"), OMP_NUM_THREADS="1")
        limit = 1.25 * ours  # enough to tell who is first
        forest, forest_peak = _process(sys.executable, "-c", FOREST, table, limit=limit, OMP_NUM_THREADS="1")
    return {"ours": ours, "peak": peak, "forest": forest, "forest_peak": forest_peak, "forest_finished": forest < limit}


def scoring() -> dict[str, object]:
    train, rng, found = sets.trial("ihdp", 0, None).train, np.random.default_rng(0), {}

    def cohort(rows: int) -> pd.DataFrame:
        table = train.covariates.iloc[rng.integers(0, len(train), rows)].reset_index(drop=True)
        table.iloc[:, :6] += rng.normal(0, 0.05, (rows, 6))
        return table

    compileall.compile_dir(Path(ccn_tasks.__file__).parent, quiet=1)  # as an install does
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _ihdp(0).export(bundle := folder / "bundle")
        FCCN(device="cpu").fit(_untidy(train.covariates), train.arm, train.y).export(folder / "untidy")
        for stem, millions, change in (("1", 1, pd.DataFrame), ("10", 10, pd.DataFrame), ("untidy", 10, _untidy)):
            schema = pa.Table.from_pandas(change(cohort(1))).schema
            with parquet.ParquetWriter(folder / f"{stem}.parquet", schema) as writer:
                for _ in range(millions):
                    writer.write_table(pa.Table.from_pandas(change(cohort(1_000_000))))
        source, untidy, scores = (folder / f"{stem}.parquet" for stem in ("10", "untidy", "scores"))
        runs = {
            "1m": [*CCN, "score", bundle, folder / "1.parquet", *THRESHOLD, "-o", scores],
            "10m": [*CCN, "score", bundle, source, *THRESHOLD, "-o", scores],
            "bare": [sys.executable, "-c", READ_AND_WRITE, source, scores, folder / "copy.parquet"],
            "untidy": [*CCN, "score", folder / "untidy", untidy, *THRESHOLD, "-o", scores],
            "untidy_bare": [sys.executable, "-c", READ_AND_WRITE, untidy, scores, folder / "copy.parquet"],
        }
        for at, (title, model) in enumerate(_other_models(train.covariates.columns)):
            model.export(other := folder / f"bundle{at}")
            runs[title] = [*CCN, "score", other, source, "--utility", "y > 0.5", "-o", scores]
        # The commands take turns, so that a slow spell of the machine falls on all alike.
        rounds = [[_process(*command) for command in runs.values()] for _ in range(5)]
        typical = dict(zip(runs, np.median(rounds, 0).tolist(), strict=True))
        for size in ("1m", "10m"):
            found[f"seconds_{size}"], found[f"peak_{size}"] = typical.pop(size)
        found["read_and_write"] = typical.pop("bare")[0]
        found["untidy"], found["untidy_bare"] = typical.pop("untidy")[0], typical.pop("untidy_bare")[0]
        found["other_bundles"] = [(title, seconds) for title, (seconds, _) in typical.items()]

        cohort(100).to_csv(folder / "few.csv", index=False)
        commands = (
            [*CCN, "score", bundle, folder / "few.csv", "-o", folder / "out.csv"],
            [sys.executable, "-c", "import onnxruntime, pandas"],
        )
        times = [
            [_timed(lambda c=c: subprocess.run(c, check=True, capture_output=True)) for c in commands] for _ in range(9)
        ]
        found["few_rows"], found["imports"] = np.median(times, 0)

        many, few, paper, loaded = cohort(500_000), cohort(300), _ihdp(0, architecture="paper", steps=10), load(bundle)
        with one_thread():
            found["in_memory"] = len(many) / _timed(lambda: loaded.decide(many, THRESHOLD[1::2]))
            found["paper_grid"] = len(few) / _timed(lambda: paper.decide(few, THRESHOLD[1::2]))
            found["peers"], rows = {}, many[:20_000].to_numpy()
            for method, fit in peers.DISTRIBUTIONAL.items():
                predict = fit(train.covariates.to_numpy(), train.arm, train.y)
                found["peers"][method] = len(rows) / _timed(
                    lambda p=predict: [o.cdf(y) for o, y in zip(p(rows), (3, 7), strict=True)]
                )
    return found | {"cores": os.cpu_count()}


def pipeline() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PREFECT_HOME": str(Path(folder, "prefect"))}
        return {
            "seconds": _timed(
                lambda: subprocess.run(
                    [*CCN, "run", "ihdp"], cwd=folder, env=environment, check=True, capture_output=True
                )
            )
        }


PARTS = {"ihdp_fit": ihdp_fit, "large_fit": large_fit, "scoring": scoring, "pipeline": pipeline}
