"""200 cohort files through the inbox flow, with 20 kills at random moments and a promotion half way."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.sets import simulated
from ccn_tasks import FCCN, storage
from ccn_tasks.operations.store import Store
from ccn_tasks.pipeline.server import prefect_api

FILES, ROWS, KILLS, BAD_EVERY = 200, 50, 20, 25


def measure() -> dict[str, int]:
    rng = np.random.default_rng(0)
    table = simulated(FILES * ROWS, 8)[0].rename_axis("id").reset_index()
    cohorts = table.drop(columns=["treatment", "outcome"])
    with tempfile.TemporaryDirectory() as name, prefect_api():
        folder, good, kills = Path(name), [], 0
        store, command = Store(folder / "store"), [sys.executable, "-m", "ccn_tasks", "inbox", folder / "study.yaml"]
        (folder / "study.yaml").write_text(
            "{table: t.csv, treatment: treatment, outcome: outcome, id: id,"
            " operations: {settle_seconds: 0, explore: 0.1}}"
        )
        FCCN(steps=50).fit(cohorts[-1000:], table["treatment"][-1000:], table["outcome"][-1000:], id="id").export(
            store.path("bundles", "a")
        )
        shutil.copytree(store.path("bundles", "a"), store.path("bundles", "b"))
        store.promote("a", None)
        for at in range(FILES):
            part = cohorts[at * ROWS : (at + 1) * ROWS]
            good += [] if (bad := at % BAD_EVERY == 7) else part["id"].tolist()
            storage.write_text(
                folder / "inbox" / f"{at:03}.csv", (part.assign(x1="?") if bad else part).to_csv(index=False)
            )

        def started() -> int:
            return len(storage.names_in(store.path("claims")))

        for at in range(KILLS):
            before, run = (
                started(),
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True),
            )
            while started() == before and run.poll() is None:  # a kill during start-up would prove nothing
                time.sleep(0.02)
            time.sleep(rng.uniform(0, 1.5))
            if run.poll() is None:
                os.killpg(run.pid, signal.SIGKILL)
                kills += 1
            run.wait()
            if at == KILLS // 2:
                store.promote("b", store.head())
        for run in [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for _ in range(2)]:
            run.wait()  # two at once
        subprocess.run(command, capture_output=True)

        counts = pd.concat([pd.read_csv(path) for path in (folder / "scores").glob("*.csv")])["id"].value_counts()
        return {
            "kills": kills,
            "good rows": len(good),
            "scored exactly once": int((counts.reindex(good) == 1).sum()),
            "other rows scored": int((~counts.index.isin(good)).sum()),
            "records": len(store.records("scored")),
            "files set aside": len(list((folder / "store" / "rejected").glob("*.reason.txt"))),
        }
