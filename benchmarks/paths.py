"""Each way of scoring against a yardstick from the same run. Run it on an otherwise idle machine."""

import compileall
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet

import ccn_tasks
from benchmarks import sets
from benchmarks.speed import CCN, _process, _timed
from ccn_tasks import FCCN, load
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.files.reading import Reading

ROUNDS = 2  # the quickest counts
WIDE_ROWS = 2000
BARE_CSV = """
import sys
from pyarrow import csv
scores = csv.open_csv(sys.argv[2], csv.ReadOptions(block_size=1 << 22, use_threads=False)).read_next_batch()
with csv.CSVWriter(sys.argv[3], scores.schema) as writer:
    for batch in csv.open_csv(sys.argv[1]):
        writer.write_batch(scores[: len(batch)])
"""


class Way(NamedTuple):
    options: list[str]
    against: str | None = "plain"
    bundle: str = "ihdp"
    suffix: str = "parquet"


LOG = "--utility=log(max(y, 0) + 1)"
WAYS = {
    "plain": Way([], None),
    "`--quantile 0.05`": Way(["--quantile=0.05"]),
    "`-exp(-y / 10)`": Way(["--utility=-exp(-y / 10)"]),
    "`log(max(y, 0) + 1)`": Way([LOG]),
    "`cvar(y, 0.1)`": Way(["--utility=cvar(y, 0.1)"]),
    "`--explore 0.1`, with a text id": Way(["--explore=0.1", "--id=id"]),
    "`--reasons 3`": Way(["--reasons=3"]),
    "`--interval`": Way(["--interval"]),
    "`--interval`, with the log": Way(["--interval", LOG]),
    "`--interval`, with `cvar`": Way(["--interval", "--utility=cvar(y, 0.1)"]),
    "plain, of counts": Way([], None, "counts"),
    "the log of counts": Way([LOG], "plain, of counts", "counts"),
    "CSV to CSV": Way([], "pyarrow's bare reading and writing", suffix="csv"),
}


def measure(rows: int = 1_000_000, covariates: int = 2000) -> dict[str, Any]:
    """Memory is measured at two fifths of `rows`, since fewer would not fill the queues, and at ten times that."""
    compileall.compile_dir(Path(ccn_tasks.__file__).parent, quiet=1)  # as an install does
    train = sets.trial("ihdp", 0, None).train
    counts = np.random.default_rng(0).poisson(3 * np.maximum(train.y, 0))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for bundle, outcome in (("ihdp", train.y), ("counts", counts)):
            FCCN(device="cpu").fit(train.covariates, train.arm, outcome).export(folder / bundle)
        sizes = [rows * 2 // 5, rows * 4]
        for size in (1, rows, *sizes):
            _write_cohort(train.covariates, size, folder)
        found = _long(folder, rows, sizes) + _wide(folder, covariates) + [_one_row(folder, train.covariates[:1])]
    return {"rows": rows, "sizes": sizes, "cores": os.cpu_count(), "paths": found}


def table(result: dict[str, Any]) -> str:
    small, large = result["sizes"]
    lines = [
        f"| Work, on {result['rows']:,} rows unless stated | Time | Ratio | Over | Peak MB, {small:,} rows | "
        f"At {large:,} |",
        "|" + " --- |" * 6,
    ]
    for each in result["paths"]:
        seconds = each["seconds"]
        time = f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"
        ratio = f"{seconds / each['yardstick']:.1f}" if each["against"] else ""
        peaks = [f"{peak:.0f}" for peak in each["peaks"]] or ["", ""]
        lines.append("| " + " | ".join([each["work"], time, ratio, each["against"] or "", *peaks]) + " |")
    return "\n".join(lines)


def _long(folder: Path, rows: int, sizes: list[int]) -> list[dict[str, Any]]:
    """Whole commands, with their start-up."""

    def command(way: Way, size: int) -> list:
        cohort = folder / f"{size}.{way.suffix}"
        return [*CCN, "score", folder / way.bundle, cohort, *way.options, "-o", folder / f"scores.{way.suffix}"]

    commands = {work: command(way, rows) for work, way in WAYS.items()}
    files = (folder / f"{stem}.csv" for stem in (rows, "scores", "copy"))
    commands[WAYS["CSV to CSV"].against] = [sys.executable, "-c", BARE_CSV, *files]
    # The commands take turns, so that a slow spell of the machine falls on all alike.
    rounds = [[_process(*each)[0] for each in commands.values()] for _ in range(ROUNDS)]
    seconds = dict(zip(commands, np.min(rounds, 0).tolist(), strict=True))
    found = []
    for work, way in WAYS.items():
        peaks = [_process(*command(way, size))[1] for size in sizes]
        found.append(_row(work, seconds[work], way.against, seconds.get(way.against), peaks))
    return found


def _wide(folder: Path, covariates: int) -> list[dict[str, Any]]:
    rng, scores, found = np.random.default_rng(0), folder / "wide-scores.csv", []
    for count in (covariates // 2, covariates):
        cohort = pd.DataFrame(rng.normal(size=(WIDE_ROWS, count)).round(4)).add_prefix("x")
        csv.write_csv(pa.table(cohort), source := folder / f"wide{count}.csv")
        arm, few = np.arange(100) % 2, cohort[:100]
        model = FCCN(device="cpu", steps=20, members=2).fit(few, arm, few["x0"] + arm + rng.normal(size=len(few)))
        model.export(bundle := folder / f"wide{count}")
        checking = _quickest(lambda b=bundle, s=source: check_cohort(load(b), s, Reading()))
        scoring = _quickest(lambda b=bundle, s=source: score_file(load(b), s, scores))
        found.append(_row(f"checking {WIDE_ROWS:,} CSV rows of {count:,} covariates", checking, "its scoring", scoring))
    whole = _quickest(lambda: _process(*CCN, "score", bundle, source, "-o", scores))
    start_up = _quickest(lambda: _process(*CCN, "score", folder / "ihdp", folder / "1.csv", "-o", scores))
    reading = _quickest(lambda: pd.read_csv(source))
    return [*found, _row("scoring the wider, less start-up", whole - start_up, "pandas' read", reading)]


def _one_row(folder: Path, person: pd.DataFrame) -> dict[str, Any]:
    bundle = load(folder / "ihdp")
    seconds = [_timed(lambda: bundle.decide(person)) for _ in range(200)]
    return _row("`decide` for one row, warm", float(np.median(seconds)))


def _write_cohort(covariates: pd.DataFrame, rows: int, folder: Path) -> None:
    rng = np.random.default_rng(0)
    cohort = covariates.iloc[rng.integers(0, len(covariates), rows)].reset_index(drop=True)
    cohort.iloc[:, :6] += rng.normal(0, 0.05, (rows, 6))
    records = pa.table(cohort)
    csv.write_csv(records, folder / f"{rows}.csv")
    parquet.write_table(records.append_column("id", [[f"c{at:09}" for at in range(rows)]]), folder / f"{rows}.parquet")


def _quickest(work: Callable[[], object]) -> float:
    return min(_timed(work) for _ in range(ROUNDS))


def _row(
    work: str, seconds: float, against: str | None = None, yardstick: float | None = None, peaks: Any = ()
) -> dict[str, Any]:
    return {"work": work, "seconds": seconds, "against": against, "yardstick": yardstick, "peaks": list(peaks)}
