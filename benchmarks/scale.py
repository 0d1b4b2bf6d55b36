"""Checking and scoring a folder of parts under a budget, on a local Dask cluster: what grows with the rows, and where.

The flow's tasks run in a fresh process for each size. The scheduler is in this one, and the workers have their own.
"""

import multiprocessing
import os
import platform
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks import scratch
from ccn_tasks.decision.request import Request

SIZES = ((10_000_000, 20), (10_000_000, 100), (100_000_000, 100))  # rows and parts
WORKERS = 2
FILES = 4  # that differ. The other parts are hard links to them
TREATED = 0.2  # the share of the cohort that the budget covers


def measure(sizes: tuple[tuple[int, int], ...] = SIZES) -> dict[str, Any]:
    from distributed import Client, LocalCluster

    from ccn_tasks import FCCN  # here, so that the other processes, which import this file, have no torch

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        scratch.folder() as folder,
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        rng = np.random.default_rng(0)
        people = _people(2000, rng)
        arm = rng.integers(0, 2, len(people))
        y = people["a"] + arm * (0.5 + people["b"]) + rng.normal(size=len(people))
        FCCN(steps=100, members=2).fit(people.assign(arm=arm, y=y), "arm", "y").export(folder / "bundle")
        _write_cohort(folder / "few", 4000 * WORKERS, 2 * WORKERS)
        runs = []
        for rows, parts in sizes:
            _write_cohort(folder / "cohort", rows, parts)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as coordinator:
                # A small cohort first, so that no import is timed.
                coordinator.submit(_coordinate, folder, "few", 1000, cluster.scheduler_address).result()
                workers_before, scheduler_before = sum(client.run(time.process_time).values()), time.process_time()
                run = coordinator.submit(_coordinate, folder, "cohort", TREATED * rows, cluster.scheduler_address)
                found = run.result() | {
                    "parts": parts,
                    "scheduler_cpu": time.process_time() - scheduler_before,
                    "workers_cpu": sum(client.run(time.process_time).values()) - workers_before,
                    "worker_peak_mb": max(client.run(_peak_mb).values()),
                }
            for name in ("cohort", "scores"):
                found[f"{name}_mb"] = sum(part.stat().st_size for part in (folder / name).iterdir()) / 1e6
                shutil.rmtree(folder / name)
            runs.append(found)
    return {"machine": f"{platform.machine()}, {os.cpu_count()} cores", "workers": WORKERS, "runs": runs}


def table(result: dict[str, Any]) -> str:
    names = ("rows", "parts", "coordinator's CPU", "its peak", "scheduler's CPU", "workers' CPU", "a worker's peak")
    lines = [f"| {' | '.join(names)} |", "|" + " ---: |" * len(names)]
    lines += [
        f"| {run['rows'] / 1e6:g}M | {run['parts']} | {run['coordinator_cpu']:.1f} s "
        f"| {run['coordinator_peak_mb']:.0f} MB | {run['scheduler_cpu']:.1f} s | {run['workers_cpu']:.0f} s "
        f"| {run['worker_peak_mb']:.0f} MB |"
        for run in result["runs"]
    ]
    return "\n".join(lines)


def _people(rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(rows, 3)).astype(np.float32), columns=["a", "b", "c"])


def _write_cohort(folder: Path, rows: int, parts: int) -> None:
    folder.mkdir()
    for at in range(parts):
        if at < FILES:
            _people(rows // parts, np.random.default_rng(1 + at)).to_parquet(folder / f"{at:04}.parquet")
        else:
            (folder / f"{at:04}.parquet").hardlink_to(folder / f"{at % FILES:04}.parquet")


def _coordinate(folder: Path, name: str, budget: float, address: str) -> dict[str, Any]:
    from ccn_tasks import tasks

    bundle, cohort, output = folder / "bundle", folder / name, folder / "scores"
    cpu, wall = time.process_time(), time.perf_counter()
    tasks.validate_cohort.fn(bundle, cohort, dask=address, output=output)
    counts = tasks.score_cohort.fn(bundle, cohort, output, Request(budget=budget), dask=address)
    return {
        "rows": counts["rows"],
        "budget": budget,
        "spend": sum(counts["totals"]["spend"].values()),
        "wall": time.perf_counter() - wall,
        "coordinator_cpu": time.process_time() - cpu,
        "coordinator_peak_mb": _peak_mb(),
    }


def _peak_mb() -> float:
    """On Linux. `getrusage` would count the peak of the process that started this one."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6
