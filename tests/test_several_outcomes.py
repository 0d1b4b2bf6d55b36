"""Several outcomes, from a table to scores, graphs, a report and the inbox."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import stats
from studies import accounts, clinic

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.operations import inbox, monitoring, promotion
from ccn_tasks.operations.store import Store
from ccn_tasks.pipeline.stages.prepare import prepare
from ccn_tasks.study import read_study

pytestmark = pytest.mark.xdist_group("outcomes")
NAMES = ["revenue", "churned", "refunds"]
COHORT = accounts(2000, seed=1)[["id", "age", "plan"]]
JOINT_EVENT = "prob(revenue > 10 and churned == 0)"


def with_gaps(table):
    return table.assign(
        revenue=table["revenue"].mask(table.index % 20 == 0), refunds=table["refunds"][table.index % 5 > 0]
    )


@pytest.fixture(scope="module")
def model():
    with pytest.warns(UserWarning, match="still teach the others: revenue in 50, refunds in 200"):
        return FCCN(steps=40, members=2).fit(with_gaps(accounts(1000)), "arm", NAMES, id="id")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.export(folder := tmp_path_factory.mktemp("accounts") / "bundle")
    return folder


def judged(model, sample, *policy):
    goal = Goal.of(Vocabulary.of_sample(sample), *policy)
    cross_fitting.check(sample, goal)
    halves = [evaluate_fold(model, sample, sample.key % 2 == half, goal) for half in (0, 1)]
    return cross_fitting.assemble(sample, goal, halves)


def test_each_outcome_has_its_own_model_and_none_is_a_covariate(model):
    assert (model.outcomes_, model.covariates_) == (NAMES, ["age", "plan"])
    assert np.abs(model.effect(COHORT) - 3 * COHORT["age"]).mean() < 0.4
    assert model.effect(COHORT, outcome="Churned").mean() == pytest.approx(0.17, abs=0.06)
    assert model.predict(COHORT, outcome="refunds")["call"].std().mean() == pytest.approx(1, abs=0.1)
    low, high = model.effect_interval(COHORT[:50], outcome="refunds")
    assert ((low < 0) & (high > 0) & (high - low < 1)).mean() > 0.8
    assert model.score(accounts(200, seed=2), outcome="refunds") == pytest.approx(-0.56, abs=0.08)
    with pytest.raises(InputError, match=r'no outcome "refund".* Did you mean "refunds"'):
        model.predict(COHORT, outcome="refund")


def test_joint_criteria_follow_the_dependence(model):
    people = COHORT[:200]
    chance = model.decide(people, JOINT_EVENT)["utility_control"]
    cuts = np.column_stack([people["age"] / 2, np.full(len(people), 0.8)])
    assert np.abs(chance - stats.multivariate_normal(cov=[[1, -0.7], [-0.7, 1]]).cdf(cuts)).mean() < 0.05
    tail = model.decide(people, "cvar(revenue - refunds, 0.1) - mean(revenue - refunds)")["utility_control"]
    assert tail.mean() == pytest.approx(-1.755 * np.sqrt(5 - 4 * 0.7), abs=0.25)  # with no dependence, -3.9


@pytest.mark.parametrize(
    "policy",
    [
        {"utility": "revenue - 4 * churned", "eligible": "prob(refunds > 4) < 0.9", "cost": "refunds", "cutoff": 0.1},
        {"utility": JOINT_EVENT},
        {"utility": {"call": "cvar(revenue - refunds, 0.1)", "control": "prob(revenue > 3 * refunds)"}},
        {"utility": "prob(revenue > 10 and churned == 0 and refunds < 3) + quantile(refunds, 0.3)"},
    ],
)
def test_the_model_the_bundle_and_a_graph_give_one_answer(model, folder, policy, tmp_path):
    few = COHORT[:60]
    expected = model.decide(few, **policy)
    assert expected["mean_revenue_call"].equals(expected["mean_call"])
    for scores in (load(folder).decide(few, **policy), load(folder).decide(COHORT, **policy)[:60]):
        pd.testing.assert_frame_equal(scores, expected, atol=5e-3)
    load(folder).compile(tmp_path / "decision.onnx", **policy)
    inputs = {"age": few["age"].to_numpy(), "plan": few["plan"].to_numpy(object)}
    found = onnxruntime.InferenceSession(tmp_path / "decision.onnx").run(["utility_0", "mean_1_0"], inputs)
    assert np.transpose(found) == pytest.approx(expected[["utility_call", "mean_churned_call"]].to_numpy(), abs=5e-3)


def test_a_budget_is_spent_on_an_outcome_and_the_totals_have_each(folder, ccn, tmp_path):
    COHORT[:100].to_csv(tmp_path / "cohort.csv", index=False)
    policy = ["--utility", "revenue - 2 * churned", "--cost", "refunds", "--budget", 30, "--interval", "--reasons", 1]
    printed = ccn("score", folder, tmp_path / "cohort.csv", *policy, "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    called = scores[scores["decision"] == "call"]
    assert 26 < called["mean_refunds_call"].sum() == pytest.approx(scores["cost"].sum())
    assert scores["cost"].sum() <= 30
    assert (called["benefit_low"] > 0.05).all()
    assert "Expected total outcome (churned)" in printed


def test_an_evaluation_values_each_outcome_and_their_trade_off(model, tmp_path):
    fitted = Fitted.from_bytes(model.model_.to_bytes())
    sample = make_sample(with_gaps(accounts(600, seed=3)), Roles("arm", NAMES, id="id"))
    evaluation = judged(fitted, sample, "revenue - 4 * churned")
    metrics = evaluation.metrics
    assert (metrics["study"]["rows"], metrics["outcomes"]["refunds"]["rows"]) == (570, 480)
    for name, truth in {"revenue": 0, "churned": 0.17, "refunds": 0}.items():
        effect = metrics["outcomes"][name]["average_effect"]["call"]
        assert abs(effect["estimate"] - truth) < 3 * effect["se"]
    ours = {name: outcome["policy"]["estimate"] for name, outcome in metrics["outcomes"].items()}
    assert metrics["policy_value"]["estimate"] == pytest.approx(ours["revenue"] - 4 * ours["churned"])
    frontier = metrics["frontiers"]["churned"]
    first, *_, last = frontier["points"]
    assert frontier["better"] == {"revenue": "higher", "churned": "lower"}
    assert all(first["means"][name]["estimate"] > last["means"][name]["estimate"] for name in frontier["better"])
    assert "How does revenue trade off against churned?" in evaluation.html()

    risky = judged(fitted, sample[:300], {"call": "cvar(revenue - refunds, 0.2)", "control": "cvar(-refunds, 0.2)"})
    for arm, truth in {"call": 7 - 1.4 * np.sqrt(2.2), "control": -3 - 1.4}.items():
        assert truth - 1.5 < risky.metrics["treat_all"][arm]["low"] < truth < risky.metrics["treat_all"][arm]["high"]


def test_the_first_outcome_may_be_a_censored_time():
    table = clinic(500).assign(rash=lambda table: 1 * (table.index % 4 == 0))
    model = FCCN(steps=20, members=2).fit(table, "arm", table[["days", "rash"]], id="id", event="died")
    sample = make_sample(table, Roles("arm", ["days", "rash"], id="id", event="died"))
    metrics = judged(model.model_, sample[:300], "prob(days > 50 and rash == 0)").metrics
    alive = np.exp(-0.5 * np.exp(0.8 * table["risk"])).mean()
    value = metrics["treat_all"]["control"]
    assert abs(value["estimate"] - 0.75 * alive) < 3 * value["se"]
    with pytest.raises(InputError, match='"rash" does not look like the time'):
        make_sample(table, Roles("arm", ["rash", "days"], event="died"))


def test_a_study_is_prepared_promoted_scored_and_reviewed(model, folder, study_file, tmp_path):
    operations = {"outcomes": "outcomes.csv", "explore": 0.5}
    table = with_gaps(accounts(600, seed=4))
    study = read_study(study_file(table, outcome=NAMES, utility="revenue - refunds", operations=operations))
    with promotion.attempt(study) as attempt:
        assert prepare(attempt.plan, attempt.folder / "prepared", tmp_path / "validation").sample.further.shape == (
            600,
            2,
        )
        attempt.store_bundle(folder)
        assert attempt.conclude()["outcome"] == "promoted"
    (tmp_path / "inbox").mkdir()
    COHORT[:200].to_csv(tmp_path / "inbox" / "today.csv", index=False)
    (arrival,) = inbox.arrivals(study)
    assert inbox.score_arrival(study, arrival)["rows"] == 200
    with_gaps(accounts(2000, seed=1)[:200]).drop(columns="arm").to_csv(tmp_path / "outcomes.csv")
    (review,) = monitoring.review(study)
    assert (review["rows"], review["realised_value"]["estimate"]) == (160, pytest.approx(7, abs=0.6))
    store = Store(study.operations.store)
    assert json.loads((folder / "manifest.json").read_text())["hash"] == store.load(store.current()).manifest["hash"]


@pytest.mark.parametrize(
    ("change", "outcomes", "message"),
    [
        ({}, ["revenue", "Revenue"], '"revenue" is named twice'),
        ({"y": 1}, ["revenue", "y"], 'name "y" first'),
        ({}, list("abcdefghi"), "from 1 to 8 outcomes, but this one has 9"),
        ({"refunds": 2}, NAMES, '"refunds" must vary'),
        ({"refunds": "some"}, NAMES, '"refunds" must'),
        ({"refunds": lambda table: table["refunds"][:12]}, NAMES, 'at least 10 rows with "refunds"'),
        ({"copy": lambda table: table["refunds"]}, NAMES, 'gives away the outcome "refunds"'),
    ],
)
def test_bad_outcomes_are_refused(change, outcomes, message):
    with pytest.raises(InputError, match=message):
        make_sample(accounts(200).assign(**change), Roles("arm", outcomes))
