"""Each design's correction, against a computation by hand on a study that needs it."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.identifications.conditional_logit import conditional_chances
from ccn_tasks.designs.identifications.plain import plain_scores
from ccn_tasks.evaluation.cross_fitting import assemble, evaluate_fold
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.weighting import design_effect


def evaluated(model, sample):
    goal = Goal.of(sample.arms)
    return assemble(sample, goal, [evaluate_fold(model, sample, sample.key % 2 == half, goal) for half in (0, 1)])


def plain(table, **roles):
    sample = make_sample(table, Roles("arm", "y", **roles))
    scores, average = plain_scores(sample, Design.of(sample).identification)
    return average.interval(scores[1] - scores[0])


@pytest.fixture(scope="module")
def registry():
    """The frail get the drug, and die sooner. It halves the hazard. Four in five people join only on day 40."""
    rng = np.random.default_rng(0)
    frail = rng.random(30_000) < 0.5
    drug = rng.random(30_000) < np.where(frail, 0.7, 0.3)
    time = rng.exponential(1 / (np.where(frail, 0.04, 0.005) * np.where(drug, 0.5, 1)))
    joined = 40.0 * (rng.random(30_000) < 0.8)
    table = pd.DataFrame({"frail": frail, "arm": 1 * drug, "joined": joined, "days": time.clip(max=90)})
    table = table.assign(died=1 * (time < 90))[time > joined]
    roles = {"event": "died", "entry": "joined", "horizon": 80}
    model = FCCN(steps=5, members=2).fit(table[:6000], "arm", "days", **roles).model_
    return table, evaluated(model, make_sample(table, Roles("arm", "days", **roles)))


def test_with_late_entry_a_row_stands_for_those_like_it_who_died_first(registry):
    table, evaluation = registry
    hazard = np.where(table["frail"], 0.04, 0.005) * np.where(table["arm"], 0.5, 1)
    by_hand = 1 / (0.2 + 0.8 * np.exp(-40 * hazard))
    cells = [table["frail"], table["arm"]]
    expected = pd.Series(by_hand / by_hand.mean(), table.index).groupby(cells).mean()
    np.testing.assert_allclose(evaluation.scores["weight"].groupby(cells).mean(), expected, rtol=0.15)
    assert np.average(table["frail"], weights=evaluation.scores["weight"]) == pytest.approx(0.5, abs=0.02)
    assert table["frail"].mean() < 0.42


def test_with_late_entry_the_propensities_are_those_at_time_zero(registry):
    table, evaluation = registry
    assert evaluation.scores["propensity_1"][table["frail"]].mean() == pytest.approx(0.7, abs=0.035)
    assert table["arm"][table["frail"]].mean() > 0.77


def test_rows_with_a_further_outcome_stand_for_those_who_lack_it(stand_ins):
    """The treated answer less at the ends of x. The model misses the square, and makes too little of those ends."""
    rng = np.random.default_rng(0)
    x, arm = rng.integers(-2, 3, 20_000), rng.integers(2, size=20_000)
    answered = rng.random(20_000) < np.where((arm == 1) & (np.abs(x) == 2), 0.2, 0.9)
    table = pd.DataFrame({"x": x, "arm": arm, "y": rng.normal(size=20_000)})
    table["later"] = np.where(answered, x**2 + rng.normal(size=20_000), np.nan)
    sample = make_sample(table, Roles("arm", ["y", "later"], design="randomised"))
    found = evaluated(stand_ins.JointStandIn(replace(sample, weight=1 / (1 + 9.0 * (np.abs(x) == 2) * arm))), sample)
    by_hand = table.groupby(["x", "arm"])["later"].mean().unstack().diff(axis=1)[1] @ table["x"].value_counts(True)
    assert found.metrics["outcomes"]["later"]["average_effect"]["1"]["estimate"] == pytest.approx(by_hand, abs=0.08)
    assert table.groupby("arm")["later"].mean().diff()[1] < -0.8


@pytest.mark.parametrize(("size", "arms"), [(2, 2), (3, 2), (4, 3), (8, 2)])
def test_the_chances_within_a_cluster_are_those_of_a_conditional_logit(size, arms):
    rng = np.random.default_rng(size)
    cluster = np.arange(24_000) // size
    x = rng.normal(size=24_000)
    scores = x[:, None] * np.linspace(0, 1, arms)
    arm = (scores + 1.5 * rng.normal(size=(24_000, arms))[cluster] + rng.gumbel(size=scores.shape)).argmax(1)
    found = conditional_chances(x[:, None], np.zeros((arms, 24_000)), arm, np.ones(24_000), cluster)
    for rows in np.arange(5 * size).reshape(5, size):
        deals = np.array(list(set(itertools.permutations(arm[rows]))))
        likelihood = np.exp(scores[rows, deals].sum(1))
        by_hand = [likelihood @ (deals == each) / likelihood.sum() for each in range(arms)]
        np.testing.assert_allclose(found[:, rows], by_hand, atol=0.04)


@pytest.mark.parametrize("slope", [0, 1.5])
def test_classes_that_got_one_arm_count_as_classes_and_not_as_pupils(slope):
    """Each of 100 schools has 4 classes of 20 pupils. Of a teacher's 20 covariates, only the first can matter."""
    rng = np.random.default_rng(0)
    teachers = rng.normal(size=(400, 20))
    ranks = (slope * teachers[:, 0] + rng.gumbel(size=400)).reshape(100, 4).argsort(1).argsort(1)
    x, arm = np.repeat(teachers, 20, 0), np.repeat(1 * (ranks.ravel() > 1), 20)
    found = conditional_chances(x, np.zeros((2, 8000)), arm, np.ones(8000), np.arange(8000) // 80)[1]
    by_class = conditional_chances(teachers, np.zeros((2, 400)), arm[::20], np.ones(400), np.arange(400) // 4)[1]
    assert np.abs(found[::20] - by_class).mean() < 0.04
    assert found.std() > 0.2 if slope else found.std() < 0.04


@pytest.fixture(scope="module")
def blocks():
    """Blocks of unequal size that treat unequal shares, and whose levels and effects go with those shares."""
    rng = np.random.default_rng(0)
    sizes, shares = rng.integers(6, 20, 80), rng.choice([0.2, 0.5], 80)
    block = np.repeat(np.arange(80), sizes)
    arm = np.concatenate([rng.permutation(np.arange(n) < n * share) for n, share in zip(sizes, shares, strict=True)])
    table = pd.DataFrame({"block": block, "x": rng.normal(size=len(block)), "arm": 1 * arm})
    return table.assign(y=20 * shares[block] + arm * (3 - 8 * shares[block]) + table.x + rng.normal(size=len(block)))


def test_the_plain_estimate_within_blocks_counts_each_by_its_size(blocks):
    differences = blocks.groupby(["block", "arm"])["y"].mean().unstack().diff(axis=1)[1]
    share = blocks["block"].value_counts(normalize=True).sort_index()
    found = plain(blocks, cluster="block", design="randomised")
    assert found["estimate"] == pytest.approx(differences @ share)
    assert found["se"] == pytest.approx(np.linalg.norm(share * (differences - differences @ share)), rel=0.03)


def test_the_plain_estimate_of_a_trial_is_the_difference_in_means(blocks):
    arms = blocks.groupby("arm")["y"]
    found = plain(blocks, ignore=["block"])
    assert found["estimate"] == pytest.approx(arms.mean().diff()[1])
    assert found["se"] == pytest.approx(np.linalg.norm(arms.sem()), rel=0.01)


def test_the_plain_estimate_with_recorded_chances_is_hajeks(blocks):
    chance = blocks.groupby("block")["arm"].transform("mean")
    treated, control = (np.average(blocks.y, weights=w) for w in (blocks.arm / chance, (1 - blocks.arm) / (1 - chance)))
    found = plain(blocks.assign(p=chance), ignore=["block"], propensity=["1:p"])
    assert found["estimate"] == pytest.approx(treated - control)


def test_the_plain_estimate_ignores_who_lacks_an_outcome(blocks):
    table = blocks.assign(y=blocks.y.mask((blocks.x > 0.5) & (blocks.index % 3 > 0)))
    assert plain(table, ignore=["block"])["estimate"] == pytest.approx(table.groupby("arm").y.mean().diff()[1])


def test_the_plain_estimate_of_a_censored_time_is_the_area_between_kaplan_meier_curves():
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=600)
    time, left = rng.exponential(10 + 5 * arm).round(), rng.uniform(0, 60, 600).round()
    table = pd.DataFrame(
        {"x": rng.normal(size=600), "arm": arm, "y": np.minimum(time, left), "seen": 1 * (time <= left)}
    )
    areas, variances = [], []
    for _, own in table.groupby("arm"):
        at_risk, events = (np.array([test(t).sum() for t in range(25)]) for test in (own.y.ge, own.y[own.seen == 1].eq))
        after = np.cumprod(1 - events / at_risk)[::-1].cumsum()[::-1]
        areas.append(after[0])
        variances.append(np.sum(after**2 * events / at_risk / (at_risk - events)))  # Greenwood's formula
    found = plain(table, event="seen", horizon=25)
    assert found["estimate"] == pytest.approx(areas[1] - areas[0])
    assert found["se"] == pytest.approx(np.sqrt(sum(variances)), rel=0.01)


@pytest.mark.parametrize("size", [2, 3, 12])
def test_a_clusters_level_cancels_and_a_policy_within_it_is_valued_without_bias(size):
    """The model's error in the effect is x. A policy that treats where x > 0 must be charged all of it."""
    rng = np.random.default_rng(size)
    cluster = np.arange(24_000) // size
    level, x = rng.normal(size=24_000)[cluster], rng.normal(size=24_000)
    table = pd.DataFrame({"cluster": cluster, "x": x, "arm": 1 * (rng.random(24_000) < expit(level))})
    sample = make_sample(
        table.assign(y=rng.normal(size=24_000)), Roles("arm", "y", cluster="cluster", design="randomised")
    )
    rows = sample.covariates.index
    identification = Design.of(sample).identification
    even = np.full((2, len(sample)), 0.5)
    weighting = identification.weighting(sample, identification.propensities(sample, even), even, 0 * even, 0 * even[0])
    assert np.diff(weighting.corrections(100 * level[rows]).mean(1)) == pytest.approx(0, abs=1e-8)
    gains = np.diff(weighting.corrections(x[rows] * sample.arm), axis=0)[0]
    assert np.mean(gains * (x[rows] > 0)) == pytest.approx(np.mean(x.clip(0)), abs=0.03)


def test_the_design_effect_is_the_size_of_clusters_that_share_their_arm_and_their_residual():
    rng = np.random.default_rng(0)
    arm, residual = rng.integers(2, size=200).repeat(6), rng.normal(size=200).repeat(6)
    rows = Rows(np.zeros((1200, 1)), arm, residual, np.ones(1200), np.zeros(1200, int), arms=2, folds=1)
    assert design_effect(rows, residual, np.arange(1200) // 6) == pytest.approx(6)
    assert design_effect(rows, residual, np.arange(1200)) == pytest.approx(1)
