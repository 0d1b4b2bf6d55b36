"""The flows, against a real Prefect server, worker and Dask cluster."""

import asyncio
import base64
import errno
import json
import pickle
import runpy
import shutil
import socket
import sys
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from processes import listed, object_store, train_in_threads, ungate, wait_for
from studies import shop

from ccn_tasks import load, storage
from ccn_tasks.datasets import ihdp
from ccn_tasks.operations import inbox
from ccn_tasks.operations.store import Store
from ccn_tasks.pipeline.stages import train as training

ROOT = Path(__file__).parents[1]
QUICK = {"steps": 20, "members": 2}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_bundle(folder, bundle):
    shutil.copytree(bundle, folder / "store" / "bundles" / "first")
    Store(folder / "store").promote("first", None)
    (folder / "inbox").mkdir()


def test_a_broken_run_resumes_from_the_cache_in_worker_processes(prefect_server, ccn, monkeypatch):
    command = ["run", "ihdp", "--repetitions", 2, "--steps", 60, "--members", 2, "-o", "out"]
    fits = [training.fit]
    with monkeypatch.context() as breaking:
        train_in_threads(breaking)
        ungate(breaking)
        breaking.setattr(training, "fit", lambda *arguments: fits.pop()(*arguments))
        assert "IndexError" in ccn(*command, fails=True)
    monkeypatch.setattr("ccn_tasks.flows.training.train.task_runner._max_workers", 1)
    assert "simulated data, 2 repetitions" in ccn(*command)

    def states():
        runs = listed(prefect_server, "task_runs", task_runs={"name": {"like_": "train-"}}, sort="ID_DESC")
        newest = max(runs, key=lambda run: run["expected_start_time"])["flow_run_id"]
        return {run["name"]: run["state_name"] for run in runs if run["flow_run_id"] == newest}

    wait_for(lambda: states() == {"train-0": "Cached", "train-1": "Completed"}, 60)
    model = base64.b64encode(Path("out/models/000.npz").read_bytes()).decode()
    assert model[:200] not in json.dumps([listed(prefect_server, kind) for kind in ("task_runs", "artifacts", "logs")])
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["true_model"]["ll"]["mean"] - metrics["model"]["ll"]["mean"] < 0.15
    assert len(pd.read_csv("out/scores.csv")) == 75
    assert {path.name for path in Path("out/figures").iterdir()} == {"cdfs.png", "widths.png"}
    assert Path("out/validation/raw/data_docs/index.html").exists()
    assert any("pehe" in each["data"] for each in listed(prefect_server, "artifacts") if each["key"] == "ccn-metrics")


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_our_tasks_in_another_flow_reuse_a_fit_only_while_it_is_fresh_and_whole(monkeypatch):
    from prefect import flow

    from ccn_tasks import tasks
    from ccn_tasks.pipeline import staleness

    fitted = []
    ungate(monkeypatch)
    monkeypatch.setattr(training, "fit", lambda sample, settings: fitted.append(settings) or b"%d" % len(fitted))

    @flow
    def own(**options):
        plan = tasks.plan_run("ihdp", repetitions=1, **options)
        prepared = Path(f"draws-{plan.first_seed}", "prepared")
        prepared = prepared if prepared.exists() else tasks.prepare_table(plan, prepared.parent)
        return int((tasks.train_repetitions.submit(plan, prepared, "out").result() / "000.npz").read_bytes())

    assert own() == 1
    shutil.rmtree("out/models")
    assert [own(), own(settings=QUICK), own(first_seed=9), own()] == [1, 2, 3, 4]

    (entry,) = Path("out/cache").iterdir()
    record = json.loads(entry.read_text())
    record["metadata"]["serializer"] = {"type": "pickle"}
    entry.write_text(json.dumps(record | {"result": base64.b64encode(pickle.dumps(Trap())).decode()}))
    assert (own(), Path("sprung").exists()) == (5, False)
    entry.write_bytes(entry.read_bytes()[:-5])
    assert own() == 6
    monkeypatch.setattr(staleness, "code_version", lambda stage: {"files": "others"})
    assert own() == 7


def test_no_fault_holds_up_other_files_and_the_server_learns_no_row(
    tmp_path, prefect_server, study_file, shop_bundle, ccn, monkeypatch
):
    from ccn_tasks import tasks

    table = pd.read_csv(ihdp.TABLE, dtype=str)
    table.loc[3, "x1"] = "Private Person"
    table.to_csv("bad.csv", index=False)
    message = ccn("run", "ihdp", "--table", "bad.csv", "-o", "out", fails=True)
    assert all(part in message for part in ('"x1"', "expect_column_values_to_be_of_type", "row 5", "Private Person"))
    assert not Path("out/models").exists()

    with_bundle(tmp_path, shop_bundle)
    shop(30).to_csv("inbox/a-unforeseen.csv", index=False)
    shop(50).assign(age="Private Person").to_csv("inbox/bad.csv", index=False)
    shop(50).assign(region="Private Person", id="Private Person").to_csv("inbox/good.csv", index=False)
    faults = {"a-unforeseen.csv": [KeyError("Private Person")], "good.csv": [OSError(errno.EIO, "A passing fault")]}
    check = inbox.check_cohort

    def faulty(bundle, cohort, reading):
        if faults.get(cohort.name):
            raise faults[cohort.name].pop()
        return check(bundle, cohort, reading)

    monkeypatch.setattr(inbox, "check_cohort", faulty)
    monkeypatch.setattr(tasks.score_arrival, "retry_delay_seconds", 0)
    message = ccn("inbox", study_file(), fails=True)
    assert all(f"{fate}: 1 of 3 files" in message for fate in ("rejected folder", "Left in the inbox"))
    assert [path.name[:4] for path in Path("scores").iterdir()] == ["good"]
    assert ccn("inbox", study_file()) == "a-unforeseen.csv: scored\n"

    def everything():
        held = json.dumps([listed(prefect_server, kind) for kind in ("logs", "artifacts", "flow_runs", "task_runs")])
        return held if held.count("Left in the inbox") >= 3 else None  # in the logs and both states, which arrive late

    held = wait_for(everything)
    assert all(part in held for part in ("ccn-drift", "expect_column_values_to_be_of_type", "FAILED", "KeyError"))
    assert "Private Person" not in held


def test_a_worker_runs_what_prefect_yaml_deploys(tmp_path, study_file, shop_bundle, prefect_server, monkeypatch):
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.deployments import run_deployment
    from prefect.testing.cli import invoke_and_assert
    from prefect.workers.process import ProcessWorker

    from ccn_tasks.blocks import BundleStore, StudyFile

    with_bundle(tmp_path, shop_bundle)
    shop(30).to_csv("inbox/a.csv", index=False)
    StudyFile(location=str(study_file())).save("shop")
    BundleStore(location=str(tmp_path / "store")).save("shop")
    assert load(BundleStore.load("shop").current()).arms.names == ["control", "E-Mail"]
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    with get_client(sync_client=True) as client:
        template = ProcessWorker.get_default_base_job_template()
        client.create_work_pool(WorkPoolCreate(name="ccn", type="process", base_job_template=template))
    monkeypatch.setenv("CCN_STUDY", "block:shop")
    invoke_and_assert(["--no-prompt", "deploy", "--all"])
    deployed = {deployment["name"]: deployment for deployment in listed(prefect_server, "deployments")}
    assert [deployed[name]["global_concurrency_limit"]["limit"] for name in ("retrain", "score")] == [1, 1]
    late = [str(run_deployment("ccn-score-inbox/score", timeout=0).id) for _ in range(3)]
    asyncio.run(ProcessWorker("ccn").start(run_once=True))
    states = [run["state_type"] for run in listed(prefect_server, "flow_runs", flow_runs={"id": {"any_": late}})]
    assert (states.count("CANCELLED") >= 2, set(states) <= {"CANCELLED", "COMPLETED"}) == (True, True)
    assert len(Store(tmp_path / "store").records("scored")) == 1


def test_a_task_is_retried_after_a_lost_connection_to_s3(shop_bundle, monkeypatch):
    from prefect import flow

    from ccn_tasks import tasks

    shop(30).to_csv("cohort.csv", index=False)
    with object_store(monkeypatch) as s3, socket.socket() as dead:
        s3.mkdir("retried")
        storage.copy(shop_bundle, "s3://retried/bundle")
        dead.bind(("127.0.0.1", 0))  # and never listens
        working = fsspec.config.conf["s3"]
        lost = {"endpoint_url": f"http://127.0.0.1:{dead.getsockname()[1]}"}
        lost["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        connections = [working | lost, working]

        def load_on_next_connection(bundle):
            monkeypatch.setitem(fsspec.config.conf, "s3", connections.pop(0))
            return load(bundle)

        monkeypatch.setattr(tasks, "load", load_on_next_connection)
        score = tasks.score_cohort.with_options(retry_delay_seconds=[0])
        assert flow(lambda: score("s3://retried/bundle", "cohort.csv", "scores.csv"), name="own")()["rows"] == 30
    assert connections == []


def test_the_example_flow_runs(shop_bundle, monkeypatch):
    shop(30).to_csv("customers.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["own_flow.py", str(shop_bundle), "customers.csv", "out.parquet"])
    runpy.run_path(str(ROOT / "examples" / "own_flow.py"), run_name="__main__")
    assert len(pd.read_parquet("out.parquet")) == 30
