"""The flows on a real Dask cluster. A worker that is to be killed is a process, and the one after it is a thread."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from processes import listed, object_store, open_to_others, running, train_in_threads, ungate, wait_for
from studies import discounts, shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.files import delimited
from ccn_tasks.decision.request import Request
from ccn_tasks.pipeline.stages import train as training

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.chdir(tmp_path)
    with LocalCluster(n_workers=0, processes=False, threads_per_worker=1, protocol="tcp://", **LOOPBACK) as found:
        yield found


@contextmanager
def doomed_worker(cluster, doom):
    """`doom` is given the worker's process, and sees to its death."""
    command = ["dask", "worker", cluster.scheduler_address, "--nthreads", 1, "--no-nanny", "--no-dashboard"]
    command += ["--host", LOOPBACK["host"], "--dashboard-address", LOOPBACK["dashboard_address"]]

    def replace():
        try:
            doom(process)
            assert process.wait(240) == -9
        finally:
            cluster.scale(1)

    with ThreadPoolExecutor(1) as pool, running(*command, cwd="/") as process:
        wait_for(lambda: cluster.scheduler.workers)
        replaced = pool.submit(replace)
        yield
    replaced.result()


def test_training_gives_the_same_results_though_a_worker_is_killed(tmp_path, cluster, study_file, monkeypatch, ccn):
    from ccn_tasks.flows.scoring import score
    from ccn_tasks.flows.training import train
    from distributed import get_worker

    asked = {"utility": "cvar(y, 0.5)", "eligible": {"E-Mail": 'region != "North"'}, "reasons": 1}
    keys = {"settings": {"steps": 20, "members": 2}, "rule": 'where(age > 50, "E-Mail", "control")'}
    study = str(study_file(shop(300), repetitions=2, budget=80, **keys, **asked))
    Path("shop.csv").chmod(0o600)
    Path("alone").mkdir()
    train_in_threads(monkeypatch)
    assert "report.html" in ccn("run", study, "-o", "alone")
    alone = json.loads(Path("alone/metrics.json").read_text())
    assert open_to_others(tmp_path / "alone") == []

    def kill_when_busy(process):
        wait_for(lambda: any(each.processing for each in list(cluster.scheduler.workers.values())))
        process.kill()

    fit = training.fit
    ungate(monkeypatch)
    monkeypatch.setattr(training, "fit", lambda *arguments: get_worker() and fit(*arguments))  # raises anywhere else
    monkeypatch.setattr(delimited, "BLOCK", 1 << 12)
    with doomed_worker(cluster, kill_when_busy):
        assert train(study, "cluster", dask=cluster.scheduler_address)["policy_value"] == alone["policy_value"]
    score("alone/bundle", "shop.csv", "batches.csv", {"budget": 80} | asked, dask=cluster.scheduler_address)
    for name in ("cluster/scores.csv", "batches.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(name), pd.read_csv("alone/scores.csv"), atol=1e-6)
    assert (Path("alone/report.html").exists(), len(list(Path("cluster/cache").iterdir()))) == (True, 6)
    assert sum(load("alone/bundle").manifest["study"]["rows"].values()) == 300  # refitted on every row


def test_a_dose_with_two_outcomes_is_trained_evaluated_and_scored_on_workers(cluster, study_file, monkeypatch):
    from ccn_tasks.flows.scoring import score
    from ccn_tasks.flows.training import train

    roles = {"treatment": "discount", "outcome": ["sales", "left"], "dose": True}
    policy = {"doses": [0, 7, 14], "utility": "y - 2 * left", "cost": "discount", "budget": 1500}
    study = study_file(discounts(300), **roles, **policy, repetitions=1, settings={"steps": 10, "members": 2})
    ungate(monkeypatch)
    cluster.scale(1)
    metrics = train(str(study), "run", dask=cluster.scheduler_address)
    assert list(metrics["treat_all"]) == ["0", "7", "14"]
    Path("cohort").mkdir()
    cohort = discounts(400, seed=1)[["id", "age", "town"]]
    for at in range(2):
        cohort[200 * at : 200 * (at + 1)].to_parquet(f"cohort/{at}.parquet")
    score("run/bundle", "cohort", "scores", {}, dask=cluster.scheduler_address)
    scores = pd.read_parquet("scores")
    assert scores["decision"].tolist() == load("run/bundle").decide(cohort)["decision"].tolist()
    assert 1480 < scores["decision"].sum() <= 1500


def test_workers_score_their_own_parts_though_one_is_killed(cluster, shop_bundle, prefect_server, monkeypatch):
    from ccn_tasks.flows.scoring import score

    def run(cohort, output):
        return score(str(shop_bundle), cohort, output, asked, dask=cluster.scheduler_address)

    def die(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith("part-000001.parquet"):
            os.kill(os.getpid(), 9)

    def add_hook(_process):
        with cluster.get_client() as client:
            client.run(sys.addaudithook, die)

    asked = {"budget": 700, "explore": 0.1}
    Path("cohort").mkdir()
    for at in range(3):
        shop(800, seed=at, start=800 * at).to_parquet(f"cohort/{at}.parquet")
    alone = score_file(load(shop_bundle), "cohort", "alone.parquet", Request(**asked))
    with doomed_worker(cluster, add_hook):
        assert run("cohort", "scores")["decisions"] == alone["decisions"]
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), pd.read_parquet("alone.parquet"), atol=1e-6)
    assert not list(Path().rglob(".partial-*"))

    with object_store(monkeypatch) as s3:
        s3.mkdir("parts")
        storage.copy(Path("cohort"), "s3://parts/cohort")
        run("s3://parts/cohort", "s3://parts/scores")
        s3.pipe("parts/cohort/1.parquet", shop(9).assign(age="Private Person").to_parquet())
        for at in (0, 2):
            s3.pipe(f"parts/cohort/{at}.parquet", shop(9).astype({"age": str}).to_parquet())
        with pytest.raises(InputError, match=r'"age".* row 10 holds') as caught:
            run("s3://parts/cohort", "s3://parts/scores")
        s3.invalidate_cache()
        pd.testing.assert_frame_equal(pd.read_parquet("parts/scores", filesystem=s3), pd.read_parquet("scores"))
        assert not [name for name in s3.find("parts") if ".partial" in name]
    assert "Private Person" in caught.value.detail

    def everything():
        held = json.dumps([listed(prefect_server, kind) for kind in ("logs", "artifacts", "flow_runs", "task_runs")])
        return held if held.count("row 10 holds") >= 3 else None  # in the logs and both states, which arrive late

    assert "Private Person" not in wait_for(everything)
