"""A treatment that is an amount, from a table to scores, graphs, a report and the inbox."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from studies import best_discount, discounts, sales

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.doses import Doses, are_far
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.policy import Policy
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.missing import margin
from ccn_tasks.designs.treatments.dose import Dose
from ccn_tasks.designs.treatments.nearest_dose import local_linear, moved_outcomes
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.operations import inbox, monitoring, promotion, standing
from ccn_tasks.pipeline.stages.prepare import prepare
from ccn_tasks.pipeline.stages.validate import validate
from ccn_tasks.study import read_study

pytestmark = pytest.mark.xdist_group("doses")
NAMES = ["sales", "left"]
ROLES = {"treatment": "discount", "outcome": NAMES, "id": "id", "dose": True}
COHORT = discounts(2000, seed=1)[["id", "age", "town"]]
FEW = COHORT[:80]


@pytest.fixture(scope="module")
def model():
    return FCCN(steps=30, members=2).fit(discounts(), **ROLES)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    model.export(folder := tmp_path_factory.mktemp("discounts") / "bundle")
    return folder


def judged(model, table, **policy):
    sample = make_sample(table, Roles(**ROLES))
    goal = Policy(**policy).for_training(sample).goal
    cross_fitting.check(sample, goal)
    halves = [evaluate_fold(model, sample, sample.key % 2 == half, goal) for half in (0, 1)]
    return cross_fitting.assemble(sample, goal, halves)


@given(st.integers(0, 1000), st.integers(2, 400), st.sampled_from([0, 0.3, 0.9]), st.sampled_from([1e-4, 1, 1e5]))
def test_any_doses_get_knots_groups_and_a_grid_that_agree(seed, levels, zeros, unit):
    rng = np.random.default_rng(seed)
    dose = unit * (rng.random(300) > zeros) * rng.choice(rng.lognormal(0, 1, levels).round(2), 300)
    assume(np.ptp(dose))
    doses = Doses.of(dose)
    assert doses.basis(NUMPY, np.array(doses.knots)) == pytest.approx(np.eye(len(doses.knots)), abs=1e-9)
    dose = dose[~are_far(dose)]
    assert doses.knots @ doses.basis(NUMPY, dose) == pytest.approx(dose, abs=1e-9 * unit)
    assert doses.groups @ doses.blend(NUMPY, dose) == pytest.approx(dose.clip(doses.groups[0], doses.groups[-1]))
    assert np.bincount(doses.group(dose)).min() >= 25 or len(doses.groups) == 2
    assert doses.checked(doses.grid) == doses.grid
    assert len(doses.grid) > 1


def test_the_grid_leaves_out_what_nobody_tried():
    dose = np.concatenate([np.arange(21.0), np.arange(80.0, 101)] * 5 + [[1000]])
    assert not [each for each in Doses.of(dose).grid if 70 > each > 30 or each > 100]
    assert Doses.of(np.tile(np.arange(101.0), 5)).grid == tuple(range(0, 101, 5))


@pytest.mark.parametrize("wild", [9999, -999])
@pytest.mark.parametrize("digits", [2, -1])
def test_one_wild_dose_moves_no_knot_and_is_reported(wild, digits):
    table = discounts().round({"discount": digits})
    clean = make_sample(table.drop(index=7), Roles(**ROLES))
    table.loc[7, "discount"] = wild
    sample = make_sample(table, Roles(**ROLES))
    assert sample.arms == clean.arms
    assert "far beyond all the others in 1 of the rows, first in row 7" in sample.notes["doubts"][0]


def test_a_dose_in_a_thin_tail_is_not_chosen():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=600), "price": rng.normal(100, 10, 600), "y": rng.normal(size=600)})
    table.loc[:1, "price"] = 150
    scores = FCCN(steps=20, members=2).fit(table, "price", "y", dose=True).decide(table, "price", doses="90,115,148")
    assert (scores["decision"] == 115).all()


def stores(seed=0):
    """Stores that sell more charge less. Within a store, each unit of price loses 0.2."""
    rng = np.random.default_rng(seed)
    store = np.repeat(np.arange(50), 16)
    level = rng.normal(size=50)[store]
    table = pd.DataFrame({"store": store, "season": rng.normal(size=len(store))})
    table["price"] = 20 - 3 * level + table["season"] + rng.normal(0, 3, len(store))
    return table.assign(sold=100 + 8 * level + table["season"] - 0.2 * table["price"] + rng.normal(size=len(store)))


@pytest.mark.slow
def test_doses_are_compared_within_clusters():
    roles = {"treatment": "price", "outcome": "sold", "cluster": "store", "dose": True}
    model = FCCN(members=2).fit(stores(), **roles)
    assert model.effect(stores(1), doses=[15, 25]).mean() == pytest.approx(-2, abs=0.6)
    unaware = FCCN(steps=20, members=2).fit(stores().drop(columns="store"), "price", "sold", dose=True)
    assert unaware.effect(stores(1), doses=[15, 25]).mean() < -8
    sample = make_sample(stores(1), Roles(**roles))
    goal = Policy(doses=[15, 20, 25]).for_training(sample).goal
    halves = [evaluate_fold(unaware.model_, sample, sample.key % 2 == half, goal) for half in (0, 1)]
    effect = cross_fitting.assemble(sample, goal, halves).metrics["average_effect"]["25"]
    assert effect["estimate"] == pytest.approx(-2, abs=1)
    moved = moved_outcomes(model.model_.under(goal.arms), Dose().under(sample, goal.arms), keep_levels=True)[0]
    assert (
        np.corrcoef(moved - sample.y, sample.dose - np.array([15, 20, 25])[Dose().under(sample, goal.arms).arm])[0, 1]
        > 0.8
    )


def test_a_wrong_slope_does_not_bias_the_ends_of_the_range():
    table = pd.DataFrame({"x": np.arange(1010) % 7, "dose": np.arange(1010) % 101, "y": np.arange(1010) % 13})
    sample = make_sample(table, Roles("dose", "y", dose=True, allow=["x"]))
    sample = Dose().under(sample, sample.arms.at_doses([0, 50, 100]))
    inverse = Design.of(sample).identification.inverse_weights(sample, np.full((3, 1010), 0.1))
    before, after = (
        np.average(sample.dose, weights=weights[0]) for weights in (inverse, local_linear(sample, inverse))
    )
    assert before > 5 > 1 > after > 0


def test_a_function_reads_the_candidate_dose(model):
    def profit(y, row):
        return y * (1 - row["Discount"] / 100)

    expected = model.decide(FEW, "y * (1 - discount / 100)")["utility_12"]
    for cohort in (FEW, FEW.assign(discount=99)):
        assert model.decide(cohort, profit)["utility_12"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_limit_on_the_dose_holds_for_the_reference_too(model):
    assert (model.decide(FEW, "-discount", eligible="discount >= 10")["decision"] == 10).all()
    assert (model.decide(FEW, "-discount", eligible="discount >= 99")["decision"] == 0).all()
    assert (model.decide(FEW, "-discount", eligible="age > -9")["decision"] == 0).all()


def test_any_dose_has_an_effect_against_the_reference(model, folder):
    expected = model.effect(FEW, doses=[0, 7.5])
    for answers in (model, load(folder)):
        assert answers.effect(FEW, 7.5) == pytest.approx(expected, abs=1e-3)
        assert answers.effect(FEW, doses=["7.5%"]) == pytest.approx(expected, abs=1e-3)
        assert np.mean(answers.effect_interval(FEW, 7.5), 0) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(InputError, match=r'"7\.5" is not on offer\. Name it among --doses'):
        model.decide(FEW, reference=7.5)


def test_the_curve_and_the_best_dose_are_learned(model):
    people = FEW[FEW["town"] == "a"]
    doses = np.linspace(0, 0.7, 8) * 37
    found = model.predict(people, doses=doses)
    assert np.mean([np.abs(found[dose].mean() - sales(people["age"], dose)) for dose in doses]) < 0.3
    assert found[doses[3]].std().mean() == pytest.approx(0.55, abs=0.15)
    assert model.effect(people, 24, outcome="left").mean() == pytest.approx(-0.8, abs=0.2)
    assert np.abs(model.decide(people)["decision"] - best_discount(people["age"])).mean() < 3
    assert model.decide(people, "y * (1 - discount / 100)", doses=[0, 10, 25])["decision"].isin([0, 10]).all()
    assert model.score(discounts(200, seed=2)) == pytest.approx(-0.3, abs=0.06)


def test_a_dose_that_nobody_alike_had_is_not_chosen(model):
    scores = model.decide(FEW, "discount")
    most = scores["decision"].groupby(FEW["town"])
    assert most.median()["a"] == model.arms_[-1]
    assert most.max()["b"] < 20
    assert scores["supported"].all()
    assert (model.decide(FEW, rule="24")["decision"] == 24).all()


@pytest.mark.parametrize(
    "policy",
    [
        {"utility": "y + discount / 4 - 2 * left"},
        {"doses": "2.5,10,25", "cost": "discount", "cutoff": 0.05, "eligible": "discount < 20 + 10 * age"},
        {"eligible": "discount > 15 + 30 * age"},
        {"doses": [0, 12, 24], "utility": "cvar(y, 0.2)", "reference": 24},
    ],
)
def test_the_model_the_bundle_and_a_graph_give_one_answer(model, folder, policy, tmp_path):
    expected = model.decide(FEW, **policy)
    for scores in (load(folder).decide(FEW, **policy), load(folder).decide(COHORT, **policy)[: len(FEW)]):
        pd.testing.assert_frame_equal(scores, expected, atol=5e-3)
    load(folder).compile(tmp_path / "decision.onnx", **policy)
    inputs = {"age": FEW["age"].to_numpy(), "town": FEW["town"].to_numpy(object)}
    found = onnxruntime.InferenceSession(tmp_path / "decision.onnx").run(
        ["dose", "gain", "uplift", "supported"], inputs
    )
    columns = ["decision", "gain", "uplift", "supported"]
    assert np.transpose(found) == pytest.approx(expected[columns].to_numpy(float), abs=5e-3)


def test_a_budget_pays_for_every_dose(folder, ccn, tmp_path):
    FEW.to_csv(tmp_path / "cohort.csv", index=False)
    policy = ["--doses", "5,10,20", "--cost", "discount", "--budget", 600, "--interval", "--reasons", 1]
    ccn("score", folder, tmp_path / "cohort.csv", *policy, "-o", tmp_path / "scores.csv")
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert 585 < scores["decision"].sum() == scores["cost"].sum() <= 600
    assert (scores["gain_low"] <= scores["gain"]).all()


def test_a_plot_is_a_fan_over_the_dose(model):
    axes = model.plot(FEW.iloc[0], "y", ax=Figure().add_subplot())
    doses, means = axes.lines[0].get_data()
    assert (axes.get_xlabel(), list(doses)) == ("discount", model.arms_)
    assert means == pytest.approx([each.mean()[0] for each in model.predict(FEW[:1]).values()])


@pytest.mark.parametrize("doses", [None, [0, 7, 12]])
def test_an_evaluation_holds_the_true_curve(model, doses):
    table = discounts(600, seed=3)
    table["left"] = table["left"].mask(table.index % 100 == 0)
    evaluation = judged(Fitted.from_bytes(model.model_.to_bytes()), table, doses=doses)
    metrics = evaluation.metrics
    for point in metrics["dose_response"]:
        truth = sales(table["age"], point["dose"])
        assert point["band"]["low"] < truth.mean() < point["band"]["high"] < point["band"]["low"] + 1.5
        assert point["quantiles"]["0.5"]["estimate"] == pytest.approx(np.median(truth), abs=0.6)
    value = metrics["policy_value"]
    assert abs(value["estimate"] - sales(table["age"], evaluation.scores["decision"]).mean()) < 3 * value["se"]
    if doses:
        assert [point["dose"] for point in metrics["dose_response"]] == doses
        assert sum(point["rows"] for point in metrics["dose_response"]) < 500  # far doses say nothing of these
        assert "The best single dose is 12" in evaluation.html()
        assert "Give everyone discount 12" in evaluation.html()
        assert [arm["rows"] for arm in metrics["overlap"]["arms"].values()] == [
            point["rows"] for point in metrics["dose_response"]
        ]


def test_a_reference_that_is_over_the_budget_is_no_baseline(model):
    metrics = judged(model.model_, discounts(300), doses=[0, 12], cost="13 - discount", budget=1000).metrics
    assert (metrics["over_budget"], metrics["recommendation"]["against"]) == (["0"], None)


def test_a_study_is_prepared_promoted_scored_and_reviewed(folder, study_file, tmp_path):
    operations = {"outcomes": "outcomes.csv", "explore": 0.5}
    study = read_study(study_file(discounts(400, seed=4), **ROLES, doses=[0, 7.5, 14], operations=operations))
    with promotion.attempt(study) as attempt:
        validate(attempt.plan, tmp_path / "validation")
        sample = prepare(attempt.plan, attempt.folder / "prepared", tmp_path / "validation").sample
        assert (sample.dose == discounts(400, seed=4)["discount"]).all()
        attempt.store_bundle(folder)
        assert attempt.conclude()["outcome"] == "promoted"
    assert promotion._compare_margin(load(folder), load(folder), None, margin(sample, 0), 1)["crps_change"] == 0
    assert list(load(study.operations.store).predict(FEW)) == [0, 7.5, 14]
    assert "for a dose" in standing.objection_of_study(load(folder), study.model_copy(update={"dose": False}))
    (tmp_path / "inbox").mkdir()
    COHORT[:200].to_csv(tmp_path / "inbox" / "today.csv", index=False)
    (arrival,) = inbox.arrivals(study)
    assert list(inbox.score_arrival(study, arrival)["decisions"]) == ["0", "7.5", "14"]
    later = discounts(2000, seed=1)[:200]
    later.to_csv(tmp_path / "outcomes.csv")
    assert monitoring.review(study)[0]["calibration"]["calibrated"]
    later.drop(columns="discount").to_csv(tmp_path / "outcomes.csv")
    assert not monitoring.review(study)[0]["calibration"]["calibrated"]  # at the doses that were decided


@pytest.mark.parametrize(
    ("change", "roles", "message"),
    [
        ({"discount": "high"}, {}, '"discount" must be numeric to be a dose, but row 0 holds "high"'),
        ({"discount": 5}, {}, '"discount" must vary'),
        ({}, {"dose": False}, "say so with --dose"),
        ({}, {"dose": "discount"}, "dose must be True or False"),
        ({}, {"reference": 99}, "range that was tried"),
        ({}, {"outcome": "sales", "received": "left"}, 'cannot have the role "received"'),
        ({"copy": lambda table: table["discount"]}, {}, 'gives away the treatment "discount"'),
    ],
)
def test_a_bad_study_is_refused(change, roles, message):
    with pytest.raises(InputError, match=message):
        make_sample(discounts(200).assign(**change), Roles(**ROLES | roles))


@pytest.mark.parametrize(
    ("doses", "message"),
    [("0,40", "range that was tried, 0 to 29"), ("-0.1,5", "but one is -0.1"), ("0,lots", '"lots"'), ("5", "From 2")],
)
def test_bad_doses_are_refused(folder, ccn, doses, message, tmp_path):
    assert message in ccn("compile", folder, "--doses", doses, "-o", tmp_path / "decision.onnx", fails=True)


def test_an_evaluation_needs_rows_near_each_dose(model):
    with pytest.raises(InputError, match=r"20 rows at or near each dose .* 10\.01 has"):
        judged(model.model_, discounts(), doses=[10, 10.01, 10.02])
