import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from studies import raw_inputs, shop

from ccn_tasks import InputError, load
from ccn_tasks.bundle.export import export
from ccn_tasks.bundle.graph import Graph
from ccn_tasks.bundle.scorer import COMPILE_FROM

HERE = Path(__file__).parent
COHORT = shop(50, seed=1).assign(v=12.5)


@pytest.fixture
def copy(shop_bundle, tmp_path):
    return Path(shutil.copytree(shop_bundle, tmp_path / "bundle"))


def test_each_g_gives_the_cdf_from_raw_columns(shop_model, shop_bundle):
    z = np.linspace(8, 17, len(COHORT))
    for arm, outcome in enumerate(shop_model.predict(COHORT).values()):
        onnx.checker.check_model(shop_bundle / f"g{arm}.onnx", full_check=True)
        (cdf,) = onnxruntime.InferenceSession(shop_bundle / f"g{arm}.onnx").run(None, raw_inputs(COHORT) | {"z": z})
        np.testing.assert_allclose(cdf, outcome.cdf(z), atol=1e-5)


def test_a_compiled_graph_decides_in_node_as_the_model_does(shop_model, shop_bundle, tmp_path, ccn):
    utility = {"control": "prob(y > v) + cvar(y, 0.1) / 100", "E-Mail": "(y > v) - 0.01 * sqrt(max(y, 0))"}
    ccn(
        "compile", shop_bundle, *(f"--utility={arm}:{text}" for arm, text in utility.items()), "-o", tmp_path / "d.onnx"
    )
    onnx.checker.check_model(tmp_path / "d.onnx", full_check=True)
    columns = raw_inputs(COHORT) | {"v": COHORT["v"].to_numpy()}
    (tmp_path / "columns.json").write_text(
        json.dumps({name: json.loads(pd.Series(v).to_json(orient="values")) for name, v in columns.items()})
    )
    example = HERE.parents[1] / "examples" / "node"
    if not (example / "node_modules").exists():
        pytest.skip("run `npm install` in examples/node first")
    found = json.loads(
        subprocess.check_output(["node", example / "decide.mjs", tmp_path / "d.onnx", tmp_path / "columns.json"])
    )
    expected = shop_model.decide(COHORT, utility)
    assert found["arm"] == expected["decision"].tolist()
    np.testing.assert_allclose(found["gain"], expected["gain"], atol=1e-4)


@pytest.mark.parametrize("rows", [60, COMPILE_FROM])
def test_gaps_outliers_and_new_categories_are_scored_as_the_model_does(rows, shop_model, shop_bundle):
    cohort = shop(rows, seed=2)
    for at, (name, odd) in enumerate([("age", np.nan), ("age", -1e9), ("income", np.nan), ("income", 1e20)]):
        cohort[name] = cohort[name].mask(cohort.index % 10 == at, odd)
    cohort.loc[4::10, "region"] = "Atlantis"
    cohort.loc[5::10, "region"] = None
    expected = shop_model.decide(cohort, "y > 12")
    assert 0 < expected["supported"].mean() < 0.7
    pd.testing.assert_frame_equal(load(shop_bundle).decide(cohort, "y > 12"), expected, atol=1e-4)


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-4"])
def test_a_stored_bundle_still_opens_and_answers_alike(folder):
    expected = pd.read_csv(HERE / folder / "scores.csv", dtype={"id": str, "cost": float})
    found = load(HERE / folder / "bundle").decide(shop(20, seed=1), "y > 12", quantiles=[0.1], interval=True)
    # The stored ends took a variance from 24 nodes, and it is now exact.
    ends = expected.columns.intersection(["gain_low", "gain_high"])
    exact = expected.columns.drop(ends)
    pd.testing.assert_frame_equal(found[exact], expected[exact], atol=1e-4)
    pd.testing.assert_frame_equal(found[ends], expected[ends], atol=2e-3)
    assert (found["gain_low"] < found["gain"]).all()


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-4"])
def test_a_stored_bundle_takes_risk_and_eligibility_into_its_graphs(folder, tmp_path):
    bundle = load(HERE / folder / "bundle")
    cohort = shop(COMPILE_FROM, seed=1)
    goal = {"utility": "cvar(y, 0.1)", "eligible": 'region != "East"'}
    small, large = (bundle.decide(rows, **goal, quantiles=[0.05], reasons=1)[:30] for rows in (cohort[:30], cohort))
    pd.testing.assert_frame_equal(large, small, atol=1e-4)
    bundle.compile(tmp_path / "d.onnx", **goal)
    (uplift,) = onnxruntime.InferenceSession(tmp_path / "d.onnx").run(["uplift"], raw_inputs(cohort[:30]))
    np.testing.assert_allclose(uplift, small["uplift"], atol=1e-4)


def test_a_model_that_was_not_distilled_is_its_own_ensemble(copy, shop_model):
    assert (copy / "ensemble.onnx").exists()
    distilled = load(copy).decide(COHORT, interval=True)
    export(shop_model.model_.ensemble, copy)
    assert not (copy / "ensemble.onnx").exists()
    whole = load(copy).decide(COHORT, interval=True)
    assert whole["decision"].equals(distilled["decision"])
    np.testing.assert_allclose(whole["gain_high"] - whole["gain"], distilled["gain_high"] - distilled["gain"])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (
            lambda b: (b / "model.onnx").write_bytes((b / "model.onnx").read_bytes()[:-9]),
            "damaged: model.onnx does not match",
        ),
        (lambda b: (b / "g1.onnx").unlink(), "damaged: g1.onnx is missing"),
        (lambda b: (b / "ensemble.onnx").unlink(), "damaged: ensemble.onnx is missing"),
        (lambda b: (b / "manifest.json").write_text("{"), "damaged: manifest.json is not JSON"),
        (lambda b: (b / "manifest.json").unlink(), "has none"),
        (lambda b: (b / "expectations.json").write_text("["), "expectations.json is not JSON"),
        (lambda b: edit(b / "manifest.json", lambda m: m["arms"]["values"].reverse()), "does not match its own hash"),
        (lambda b: edit(b / "manifest.json", lambda m: m.update(format_version=99)), "newer format.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(copy, harm, message):
    harm(copy)
    with pytest.raises(InputError, match=message):
        load(copy)


def test_an_edited_suite_is_enforced_and_outlives_a_new_export(copy, shop_model):
    def cap_age(severity):
        rule = {"type": "expect_column_values_to_be_between", "kwargs": {"column": "age", "max_value": 60}}
        edit(copy / "expectations.json", lambda suite: suite["expectations"].append(rule | {"severity": severity}))

    before = load(copy).decide(COHORT)["supported"]
    cap_age("warning")
    assert load(copy).decide(COHORT)["supported"].equals(before & (COHORT["age"] <= 60))
    cap_age("critical")
    with pytest.raises(InputError, match='"age" must meet the rule'):
        load(copy).decide(COHORT)
    edited = (copy / "expectations.json").read_text()
    shop_model.export(copy)
    assert [path.read_text() for path in copy.glob("expectations.edited-*")] == [edited]


def test_export_refuses_graphs_that_disagree_with_torch(shop_model, tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "nan_to_zero", lambda g, x: 0.0 * x)
    with pytest.raises(RuntimeError, match="disagree with the model"):
        shop_model.export(tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_export_leaves_other_peoples_files_alone(shop_model, tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(InputError, match="is not one"):
        shop_model.export(tmp_path)


def test_scoring_imports_no_training_stack_and_turns_telemetry_off(shop_bundle, tmp_path):
    COHORT.to_csv(tmp_path / "c.csv", index=False)
    script = f"""
import os, sys
from ccn_tasks.cli import main
assert main(["score", {str(shop_bundle)!r}, "c.csv", "--utility", "y > v", "-o", "s.csv"]) == 0
assert not {{"torch", "prefect", "dvc", "great_expectations", "sklearn", "scipy", "onnx"}} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == os.environ["DO_NOT_TRACK"] == os.environ["DVC_NO_ANALYTICS"] == "1"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={}, check=True)


def test_a_utility_of_the_mean_alone_is_scored_without_g(shop_model, shop_bundle, tmp_path):
    cohort = shop(COMPILE_FROM, seed=3)
    bundle = load(shop_bundle)
    scores = bundle.decide(cohort, "2 * y - 1")
    for arm, outcome in shop_model.predict(cohort).items():
        np.testing.assert_allclose(scores[f"utility_{arm}"], 2 * outcome.mean() - 1, rtol=1e-5)

    def nodes(utility):
        bundle.compile(path := tmp_path / "decision.onnx", utility)
        return len(onnx.load(path).graph.node)

    assert nodes("2 * y - 1") < nodes("y > 12") - 50
