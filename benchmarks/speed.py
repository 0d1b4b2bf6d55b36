"""Speed and memory, each as a ratio from one run. Run it on an otherwise idle machine."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from benchmarks import real_tables, rivals, sets
from benchmarks.markdown import grid
from ccn_tasks import FCCN

CCN = [sys.executable, "-m", "ccn_tasks"]
SCORED = ("protein", "diamonds", "hotel")
ROLES = ("--treatment", "treatment", "--outcome", "outcome")
IHDP_ROWS = 10_000_000
WIDE_ROWS = 4_000_000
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


def fits(data: Path) -> dict[str, Any]:
    """`ccn fit` on real tables whose bundles are wide, and the scoring of those bundles."""
    figures: dict[str, Any] = {"fits": {}, "scoring": {}}
    for name in SCORED:
        x, arm, y = real_tables.with_an_effect(name, data).train
        with tempfile.TemporaryDirectory() as scratch:
            x.assign(treatment=arm, outcome=y).to_parquet(table := Path(scratch, "table.parquet"), index=False)
            bundle = Path(scratch, "bundle")
            ours, peak = _process(*CCN, "fit", table, *ROLES, "-o", bundle)
            started = time.perf_counter()
            predict = rivals.boosting(x, arm, y)
            figures["fits"][name] = {"ours": ours, "peak": peak, "lightgbm": time.perf_counter() - started}
            rate = os.cpu_count() * 2000 / _timed(partial(predict, x[:2000]))
            figures["scoring"][name] = _scoring(bundle, x, WIDE_ROWS) | {"lightgbm": rate}
    return figures


def commands(jobs: list[tuple[str, int, int]], data: Path) -> dict[str, Any]:
    """Seconds and peak megabytes for each command, on a simulated table of so many rows and columns."""
    figures = {}
    for command, rows, columns in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            sets.simulated(rows, columns)[0].to_parquet(table := Path(scratch, "table.parquet"))
            title = f"`ccn {command}`, {rows:,} x {columns}"
            figures[title] = _process(*CCN, command, table, *ROLES, "-o", Path(scratch, "output"))
    return figures


def ihdp(data: Path) -> dict[str, Any]:
    def fitted(seed: int) -> FCCN:
        train = sets.trial("ihdp", seed, None).train
        return FCCN().fit(train.covariates, train.arm, train.y)

    with tempfile.TemporaryDirectory() as bundle:
        fitted(0).export(bundle)
        seconds = np.mean([_timed(partial(fitted, seed)) for seed in range(5)])
        return {
            "fit": seconds,
            "scoring": _scoring(Path(bundle), sets.trial("ihdp", 0, None).train.covariates, IHDP_ROWS),
        }


def table(results: dict[str, Any]) -> str:
    fitting, scored = results["fits"]["fits"], {"IHDP": results["ihdp"]["scoring"]} | results["fits"]["scoring"]
    first = [
        {"work": f"`ccn fit`, {name}", "time": f"{each['ours']:.0f} s", "peak memory": f"{each['peak']:,.0f} MB"}
        | {"over the LightGBM recipe's time": f"{each['ours'] / each['lightgbm']:.1f}"}
        for name, each in fitting.items()
    ]
    for title, (seconds, peak) in (results["commands"] | results.get("million", {})).items():
        first.append({"work": title, "time": f"{seconds:.0f} s", "peak memory": f"{peak:,.0f} MB"})
    first.append({"work": "a fit to IHDP, in Python", "time": f"{results['ihdp']['fit']:.1f} s"})
    second = [
        {"bundle": name, "rows": f"{each['rows']:,}", "rows a second": f"{(rate := each['rows'] / each['ours']):,.0f}"}
        | {
            "peak memory": f"{each['peak']:.0f} MB",
            "over bare reading and writing": f"{each['ours'] / each['bare']:.1f}",
        }
        | {"times the LightGBM recipe's rate": f"{rate / each['lightgbm']:.0f}" if "lightgbm" in each else ""}
        for name, each in scored.items()
    ]
    return f"{grid(first)}\n\n{grid(second)}"


def _scoring(bundle: Path, x: pd.DataFrame, rows: int) -> dict[str, float]:
    """Parquet to Parquet. The two commands take turns, and each time is the middle of three."""
    rng = np.random.default_rng(0)
    block = x.iloc[rng.integers(len(x), size=1_000_000)].reset_index(drop=True)
    for name in block.columns[x.nunique() > 100].intersection(block.select_dtypes(float).columns):
        block[name] += rng.normal(0, 0.01 * x[name].std(), len(block))  # or Parquet would store a dictionary
    with tempfile.TemporaryDirectory() as folder:
        cohort, scores, copy = (Path(folder, f"{stem}.parquet") for stem in ("cohort", "scores", "copy"))
        with parquet.ParquetWriter(cohort, (part := pa.Table.from_pandas(block)).schema) as writer:
            for _ in range(rows // len(block)):
                writer.write_table(part)
        commands = (
            [*CCN, "score", bundle, cohort, "--utility", "y > 3", "-o", scores],
            [sys.executable, "-c", READ_AND_WRITE, cohort, scores, copy],
        )
        (ours, peak), (bare, _) = np.median([[_process(*command) for command in commands] for _ in range(3)], 0)
    return {"rows": rows, "ours": ours, "peak": peak, "bare": bare}


PARTS = {
    "fits": fits,
    "commands": partial(commands, [("fit", 2000, 25), ("evaluate", 2000, 25)]),
    "million": partial(commands, [("fit", 1_000_000, 21)]),
    "ihdp": ihdp,
}
