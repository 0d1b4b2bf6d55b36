"""A bundle as an MLflow model, loaded in this process and behind MLflow's own server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pandas as pd
import pytest
from packaging.requirements import Requirement
from processes import free_port, listening, open_to_others, running, ungate, wait_for, without_reports
from studies import shop

from ccn_tasks import InputError, load
from ccn_tasks.decision.policy import Policy
from ccn_tasks.operations.store import Store

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]  # so that one worker imports MLflow
OPTIONS = {"utility": {"E-Mail": "y - 1"}, "quantiles": [0.1], "reasons": 6}


@pytest.fixture(scope="module")
def bundle(shop_bundle, tmp_path_factory):
    """A private bundle, whose policy names a column that is no covariate."""
    folder = shutil.copytree(shop_bundle, tmp_path_factory.mktemp("mlflow") / "bundle")
    (folder / "policy.json").write_text(json.dumps({"utility": "-y", "eligible": {"E-Mail": "consent and AGE > 30"}}))
    folder.chmod(0o700)
    return load(folder)


@pytest.fixture(scope="module")
def model(bundle):
    bundle.to_mlflow(folder := Path(bundle.location).with_name("model"), **OPTIONS)
    return folder


def cohort(rows=30):
    return shop(rows, seed=5).drop(columns=["arm", "spend"]).assign(consent=lambda table: table.index % 3 > 0)


def test_predict_is_decide_for_a_table_of_any_types(bundle, model, monkeypatch):
    import mlflow.pyfunc

    monkeypatch.setattr(sys, "path", list(sys.path))  # MLflow puts the model's code first
    loaded = mlflow.pyfunc.load_model(model)
    people = cohort().astype({"region": "category"})
    expected = bundle.decide(people, **OPTIONS)
    assert set(expected["decision"]) == {"control", "E-Mail"}
    pd.testing.assert_frame_equal(loaded.predict(people).astype(expected.dtypes), expected, check_exact=True)
    assert "id" not in loaded.predict(people.drop(columns="id"))
    signature = loaded.metadata.signature
    assert set(signature.inputs.required_input_names()) == set(people) - {"id"}
    assert signature.outputs.input_names() == list(expected)


def test_the_model_is_private_has_no_pickle_and_needs_only_the_light_install(model):
    def names(path):
        return {Requirement(line).name for line in path.read_text().splitlines() if not line.startswith("#")}

    light = names(Path(__file__).parents[2] / "requirements-scoring.txt")
    assert names(model / "requirements.txt") == light | {"mlflow-skinny"}
    assert not [path for path in model.rglob("*") if ".pkl" in path.suffixes]
    assert open_to_others(model) == []


def test_what_cannot_be_kept_or_replaced_is_refused(bundle, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        bundle.to_mlflow(tmp_path)
    for options in ({"utility": lambda y: y}, {"rule": lambda table: "control"}):
        with pytest.raises(InputError, match="expression"):
            bundle.to_mlflow(tmp_path / "model", **options)
    for budgeted, options in ((bundle, {"budget": 20}), (bundle.following(Policy(budget=20)), {})):
        with pytest.raises(InputError, match="give the cutoff"):
            budgeted.to_mlflow(tmp_path / "model", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_mlflow_serves_it_over_http(bundle, model, tmp_path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def post(people):
        records = json.loads(people.to_json(orient="records", date_format="iso"))
        url = f"http://127.0.0.1:{port}/invocations"
        return httpx.post(url, json={"dataframe_records": records}, trust_env=False, timeout=60)

    port = free_port()
    command = [
        "mlflow",
        "models",
        "serve",
        "-m",
        model,
        "--env-manager",
        "local",
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    with running(*command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        wait_for(lambda: server.poll() is not None or listening(port))
        answer = json.loads(post(cohort()).raise_for_status().text, parse_constant=refuse)
        bad = post(cohort(2).assign(age="forty"))
        short, long = (post(cohort(2).assign(id=pd.array([id, None]))) for id in (7, 2**53 + 1))
    assert [repr(each["id"]) for each in short.json()["predictions"]] == ["7", "None"]
    assert (long.status_code, "Send the ids as text" in long.json()["message"]) == (400, True)
    expected = bundle.decide(cohort(), **OPTIONS)
    assert expected.isna().any(axis=None)
    pd.testing.assert_frame_equal(pd.DataFrame(answer["predictions"]).astype(expected.dtypes), expected)
    assert bad.status_code == 400
    assert 'Column "age" must be numeric' in bad.json()["message"]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_retraining_is_logged_and_the_current_bundle_is_registered(
    study_file, prefect_server, ccn, tmp_path, monkeypatch
):
    import mlflow

    def study(rows, **keys):
        operations = {"tracking_uri": "sqlite:///mlflow.db", "registered_model": "shop"}
        return study_file(shop(700)[:rows], operations=operations, settings={"steps": 20, "members": 2}, **keys)

    def champion():
        version = client.get_model_version_by_alias("shop", "champion")
        return int(version.version), version.tags["ccn_bundle"]

    ungate(monkeypatch)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(sys, "path", list(sys.path))
    store = Store(tmp_path / "store")
    ccn("retrain", study_file(shop(700)[:300], settings={"steps": 20, "members": 2}))  # before any tracking
    first = store.current()
    ccn("retrain", study(700))
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    second = store.current()
    assert champion() == (1, second)

    assert "version 2 of shop" in ccn("rollback", study(700, utility="-y"))
    ccn("retrain", study(700, utility="-y"))
    assert champion() == (2, first)
    model = mlflow.pyfunc.load_model(client.get_model_version("shop", "2").source)
    assert model.predict(cohort())["decision"].tolist() == store.load().decide(cohort(), "-y")["decision"].tolist()

    runs = client.search_runs([client.get_experiment_by_name("shop").experiment_id])
    assert [run.info.run_name for run in runs] == [second, first]
    report = json.loads(Path(store.path("reports", second, "metrics.json")).read_text())
    assert runs[0].data.metrics["policy_value"] == report["policy_value"]["estimate"]
    assert (runs[0].data.params["steps"], runs[0].data.tags["outcome"]) == ("20", "promoted")
    assert "report.html" in [each.path for each in client.list_artifacts(runs[0].info.run_id)]
    assert list(Path().iterdir()) == []

    without_reports(monkeypatch)
    printed = ccn("retrain", study(690, budget=20))
    assert store.current() not in (first, second)
    assert "not registered in MLflow, since a served model would give each call the study's whole budget" in printed
    assert champion() == (2, first)
