"""The flows, against a real Prefect server, worker and Dask cluster."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
from processes import free_port, listed, listening, running, wait_for
from studies import shop

from ccn_tasks import InputError, load
from ccn_tasks.data import delimited, ihdp
from ccn_tasks.operations.store import Store

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_bundle(folder, bundle):
    shutil.copytree(bundle, folder / "store" / "bundles" / "first")
    Store(folder / "store").promote("first", None)
    (folder / "inbox").mkdir()


def test_a_killed_run_resumes_and_never_reuses_a_stale_repetition(tmp_path, prefect_server, ccn):
    command, models = ["run", "ihdp", "--repetitions", 5, "--steps", 300, "-o", "out"], tmp_path / "out" / "models"
    with running("ccn", *command):
        wait_for(lambda: list(models.glob("*.npz")))
    finished = {path: path.stat().st_mtime_ns for path in models.glob("*.npz")}
    assert len(finished) < 5
    assert "simulated data, 5 repetitions" in ccn(*command)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished

    metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert metrics["true_model"]["ll"]["mean"] - metrics["model"]["ll"]["mean"] < 0.15
    assert len(pd.read_csv("out/scores.csv")) == 75
    assert {path.name for path in Path("out/figures").iterdir()} == {"cdfs.png", "widths.png"}
    assert Path("out/validation/raw/data_docs/index.html").exists()
    assert any(
        "pehe" in artifact["data"]
        for artifact in listed(prefect_server, "artifacts")
        if artifact["key"] == "ccn-metrics"
    )

    for change in (["--steps", 20], ["--steps", 20, "--first-seed", 9]):
        before = (models / "000.npz").read_bytes()
        ccn("run", "ihdp", "--repetitions", 1, "-o", "out", *change)
        assert (models / "000.npz").read_bytes() != before
        assert load("out/bundle").manifest["settings"]["steps"] == 20


def test_bad_data_stops_the_flow_and_the_server_learns_no_row(tmp_path, prefect_server, study_file, shop_bundle, ccn):
    table = pd.read_csv(ihdp.TABLE, dtype=str)
    table.loc[3, "x1"] = "Private Person"
    table.to_csv("bad.csv", index=False)
    message = ccn("run", "ihdp", "--table", "bad.csv", "-o", "out", fails=True)
    assert all(part in message for part in ('"x1"', "expect_column_values_to_be_of_type", "row 5", "Private Person"))
    assert not Path("out/models").exists()

    with_bundle(tmp_path, shop_bundle)
    shop(50).assign(age="Private Person").to_csv("inbox/bad.csv", index=False)
    shop(50).assign(region="Private Person", id="Private Person").to_csv("inbox/good.csv", index=False)
    assert "1 of 2 files" in ccn("inbox", study_file(), fails=True)
    assert len(list(Path("scores").iterdir())) == 1

    def everything():
        held = json.dumps([listed(prefect_server, kind) for kind in ("logs", "artifacts", "flow_runs", "task_runs")])
        return held if held.count("Set aside") >= 3 else None  # in the logs and both states, which arrive late

    held = wait_for(everything)
    assert all(part in held for part in ("ccn-drift", "expect_column_values_to_be_of_type", "FAILED"))
    assert "Private Person" not in held


def test_dask_gives_the_same_results_though_a_worker_is_killed(tmp_path, study_file, monkeypatch):
    from ccn_tasks.flows.scoring import score
    from ccn_tasks.flows.training import train
    from distributed import Client

    study, port = str(study_file(repetitions=2, budget=150, settings={"steps": 30, "members": 2})), free_port()
    alone, address = train(study, "alone"), f"tcp://127.0.0.1:{port}"
    monkeypatch.setattr(delimited, "BLOCK", 1 << 13)
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        stack.enter_context(running("dask", "scheduler", "--port", port, *quiet))
        wait_for(lambda: listening(port))
        worker = ["dask", "worker", address, "--nthreads", 1, "--no-nanny", *quiet]
        doomed = stack.enter_context(running(*worker))
        client = stack.enter_context(Client(address, set_as_default=False))
        flow = stack.enter_context(running("ccn", "run", study, "--dask", address, "-o", "cluster"))
        wait_for(lambda: list(Path("cluster/models").glob("*.npz")) and any(client.processing().values()))
        doomed.kill()
        for _ in range(2):
            stack.enter_context(running(*worker))
        assert flow.wait(300) == 0
        score("alone/bundle", "shop.csv", "parts.csv", {"budget": 150}, dask=address)
    assert json.loads(Path("cluster/metrics.json").read_text())["policy_value"] == alone["policy_value"]
    assert Path("cluster/scores.csv").read_text() == Path("alone/scores.csv").read_text()
    pd.testing.assert_frame_equal(pd.read_csv("parts.csv"), pd.read_csv("alone/scores.csv"), atol=1e-6)
    assert Path("alone/report.html").exists()
    assert sum(load("alone/bundle").manifest["study"]["rows"].values()) == 600  # refitted on every row


def test_a_worker_runs_what_prefect_yaml_deploys(tmp_path, study_file, shop_bundle, prefect_server):
    from ccn_tasks.blocks import BundleStore, StudyFile

    with_bundle(tmp_path, shop_bundle)
    shop(30).to_csv("inbox/a.csv", index=False)
    StudyFile(location=str(study_file())).save("shop")
    BundleStore(location=str(tmp_path / "store")).save("shop")
    assert load(BundleStore.load("shop").current()).arms.names == ["control", "E-Mail"]
    shutil.copy(ROOT / "prefect.yaml", tmp_path)
    for command in (
        ["work-pool", "create", "ccn", "--type", "process"],
        ["--no-prompt", "deploy", "--all"],
        ["deployment", "run", "ccn-score-inbox/score"],
    ):
        subprocess.run(["prefect", *command], check=True, env=os.environ | {"CCN_STUDY": "block:shop"})
    assert {"retrain", "score"} <= {deployment["name"] for deployment in listed(prefect_server, "deployments")}
    with running("prefect", "worker", "start", "--pool", "ccn"):
        wait_for(lambda: Store(tmp_path / "store").records("scored"))


def test_the_example_flow_runs(tmp_path, shop_bundle):
    shop(30).to_csv("customers.csv", index=False)
    subprocess.run(
        [sys.executable, ROOT / "examples" / "own_flow.py", shop_bundle, "customers.csv", "out.parquet"], check=True
    )
    assert len(pd.read_parquet("out.parquet")) == 30


def test_an_unexpected_error_reaches_the_server_without_its_text():
    from ccn_tasks.operations.dispatch import discreet

    secret = "Private Person"
    with pytest.raises(RuntimeError, match="KeyError") as caught:
        discreet(lambda: {}[secret])()
    assert (secret in str(caught.value), caught.value.__context__) == (False, None)
    with pytest.raises(InputError, match="has none"):
        discreet(load)("nowhere")
