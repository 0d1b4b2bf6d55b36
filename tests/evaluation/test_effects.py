import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from studies import linear, shop

from ccn_tasks.data.study.roles import Roles
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.identifications.covariates import Identification
from ccn_tasks.evaluation.estimates import effects, projection
from ccn_tasks.intervals import Averager


def confounded(rows=3000, arms=2):
    x, arm, y = linear(rows, arms=arms)
    return pd.DataFrame(x).add_prefix("x").assign(arm=arm, spend=y)


@pytest.fixture(scope="module")
def three_arms(judge):
    """Weighted towards high x1, to a mean of 0.8 / 3, so that arm a's average effect is a * (1 + 0.8 / 3)."""
    table = confounded(arms=3).assign(w=lambda t: 1 + (t.x1 > 0), shop=np.arange(3000) // 5)
    return judge(table, {2: "y - 1"}, subgroups=["x1", "x3"], weight="w", cluster="shop")


def in_mixed_shops():
    """The arms of the rows that `three_arms` covers."""
    arm = confounded(arms=3)["arm"]
    return arm[arm.groupby(arm.index // 5).transform("nunique") > 1]


def test_effects_and_their_projection_follow_the_weights_in_every_arm(three_arms, covers):
    found = three_arms.metrics
    for arm in (1, 2):
        assert covers(found["average_effect"][str(arm)], arm * (1 + 0.8 / 3))
        assert covers(found["effect_on_treated"][str(arm)], arm * (1 + 0.8 / 3))
        terms = found["projection"][str(arm)]
        truth = {"(intercept)": arm, "x0": 0, "x1": arm, "x2": 0, "x3": 0}
        assert terms.keys() == truth.keys()
        assert all(covers(terms[term], slope) and terms[term]["se"] < 0.06 for term, slope in truth.items())
    assert found["heterogeneity"]["p"] < 1e-6


def test_subgroups_are_counted_tested_and_in_the_utilitys_units(three_arms):
    found = three_arms.metrics
    low, _, high = thirds = [group for group in found["subgroup_effects"] if group["column"] == "x1"]
    assert sum(sum(group["rows_by_arm"].values()) for group in thirds) == len(in_mixed_shops()) > 2900
    assert high["utility_effects"]["2"]["estimate"] == pytest.approx(high["effects"]["2"]["estimate"] - 1, abs=1e-4)
    assert high["assigned"]["2"] > 0.9 > 0.1 > low["assigned"]["2"]
    p = {test["column"]: test["p"] for test in found["subgroup_tests"]}
    assert p["x1"] < 1e-6 < 0.01 < p["x3"]


def test_each_rows_scores_average_to_the_metrics(three_arms):
    scores = three_arms.scores
    found = three_arms.metrics
    for column, interval in (("effect_2", found["average_effect"]["2"]), ("policy", found["policy_value"])):
        assert np.average(scores[column], weights=scores["weight"]) == pytest.approx(interval["estimate"])
    np.testing.assert_array_equal(scores["arm"], in_mixed_shops())


def test_the_treated_differ_from_everyone_where_those_who_gain_are_chosen(judge, covers):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    arm = rng.random(4000) < special.expit(x)
    # The linear model misses the square, which leaves the weights to do the work.
    table = pd.DataFrame({"x": x, "arm": arm * 1, "spend": 0.3 * x**2 + arm * (1 + x) + rng.normal(size=4000)})
    found = judge(table).metrics
    assert covers(found["effect_on_treated"]["1"], 1 + 2 * stats.norm.expect(lambda x: x * special.expit(x)))
    assert covers(found["average_effect"]["1"], 1)
    assert not covers(found["effect_on_treated"]["1"], 1)


def test_intervals_widen_where_overlap_is_poor_and_only_for_what_needs_it(judge):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    remote = rng.random(3000) < 0.25
    arm = 1 * (rng.random(3000) < np.where(remote, 0.003, 0.5))  # anyone could have been a control
    evaluation = judge(pd.DataFrame({"x": x, "remote": remote, "arm": arm, "spend": rng.normal(size=3000)}))
    found = evaluation.metrics
    seen = {column: scores.sem() for column, scores in evaluation.scores.filter(regex="outcome|effect").items()}
    assert found["average_effect"]["1"]["se"] > 1.5 * seen["effect_1"]
    assert found["average_outcome"]["1"]["se"] == found["treat_all"]["1"]["se"] > 1.5 * seen["outcome_1"]
    assert found["average_outcome"]["0"]["se"] == pytest.approx(seen["outcome_0"], rel=0.03)
    assert found["effect_on_treated"]["1"]["se"] < 0.06


@pytest.mark.parametrize(("size", "is_luck"), [(50, False), (10, True)])
def test_a_group_in_which_nobody_had_an_arm_lacks_overlap_though_its_propensity_is_shrunk(size, is_luck):
    rng = np.random.default_rng(0)
    remote = np.arange(400) < size
    table = pd.DataFrame(
        {"x": rng.normal(size=400), "arm": rng.integers(0, 2, 400) * ~remote, "y": rng.normal(size=400)}
    )
    e = np.where(remote, 0.06, 0.5)
    untreated, treated = Identification().reachable(make_sample(table, Roles("arm", "y")), np.stack([1 - e, e]))
    assert untreated.all()
    np.testing.assert_array_equal(treated, ~remote | is_luck)


def test_the_worst_shares_mean_is_no_surer_than_its_quantile(judge):
    rng = np.random.default_rng(0)
    spend = (rng.random(400) > 0.1) * rng.uniform(3, 9, 400)
    table = pd.DataFrame({"x": rng.normal(size=400), "arm": rng.integers(0, 2, 400), "spend": spend})
    for own in judge(table).metrics["distributions"]["treat_all"].values():
        assert own["quantiles"]["0.1"]["high"] > 3
        assert own["cvar"]["0.1"]["high"] > 0.3


def test_the_rank_weights_give_the_area_under_the_targeting_curve():
    rng = np.random.default_rng(0)
    priority = rng.normal(size=5000)
    ranked = np.sort(priority)[::-1]
    area = np.mean(ranked.cumsum() / np.arange(1, 5001) - ranked.mean())
    assert np.mean(effects._emphasis(priority, np.ones(5000)) * priority) == pytest.approx(area, rel=2e-3)
    assert not effects._emphasis(np.zeros(5000), rng.random(5000)).any()


@pytest.mark.parametrize("size", [1, 4])
def test_the_projections_errors_are_the_jackknifes(size):
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(30), size)
    basis = np.linalg.qr(rng.normal(size=(30, 3))[unit])[0]
    y = rng.normal(size=len(unit))
    refits = np.array([np.linalg.lstsq(basis[unit != at], y[unit != at])[0] for at in range(30)])
    moves = projection._moves(basis, y - basis @ basis.T @ y, Averager.of(np.ones(len(y)), unit))
    np.testing.assert_allclose(moves, (basis.T @ y - refits) * np.sqrt(29 / 30))


def test_the_projection_takes_categories_dates_and_gaps_and_drops_copies(judge):
    terms = judge(shop().assign(months=lambda t: 12 * t.age), id="id").metrics["projection"]["E-Mail"]
    assert {"income is missing", "joined", "member"} < terms.keys()
    assert sum(term.startswith("region = ") for term in terms) == 2
    assert ("age" in terms) != ("months" in terms)


def test_the_average_effects_bounds_match_the_normal_formula_whatever_the_utility(judge):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=4000), "arm": rng.integers(0, 2, 4000)})
    table["spend"] = table.x - 0.5 * table.arm + rng.normal(size=4000)
    evaluation = judge(table, "3 * y")
    found = evaluation.metrics["sensitivity"]["average_effect"]["1"]
    effect = evaluation.metrics["average_effect"]["1"]
    assert (found["curve"][0]["least"], found["curve"][0]["high"]) == pytest.approx(
        (effect["estimate"], effect["high"])
    )
    twice = found["curve"][4]
    assert (twice["most"] - twice["least"]) / 2 == pytest.approx(1.5 * stats.norm.pdf(stats.norm.ppf(2 / 3)), rel=0.05)
    assert 1 < found["to_lose_significance"] < found["to_overturn"] == pytest.approx(1.9, abs=0.2)
    share = found["robustness_value"]
    assert share * np.sqrt(4 / (1 - share)) == pytest.approx(-effect["estimate"], rel=0.05)
    assert 'arm "1" lowers average spend by 0.' in evaluation.metrics["verdict"]["finding"]


def test_the_populations_quantiles_and_cvar_are_right_under_confounding(judge, covers):
    found = judge(confounded()).metrics["distributions"]
    for arm, sd in ((0, np.sqrt(1.25)), (1, 1.5)):
        own = found["treat_all"][str(arm)]
        assert all(covers(each, stats.norm.ppf(float(q), arm, sd)) for q, each in own["quantiles"].items())
        assert covers(own["cvar"]["0.1"], arm - sd * stats.norm.pdf(stats.norm.ppf(0.1)) / 0.1)
        np.testing.assert_allclose(own["cdf"], stats.norm.cdf(found["outcomes"], arm, sd), atol=0.04)
    lowest = np.sort(confounded().spend)[:300]
    assert found["current_practice"]["cvar"]["0.1"]["estimate"] == pytest.approx(lowest.mean())
    assert "of the population" in found["of"]


@pytest.mark.parametrize("kind", ["binary", "mostly zero", "count"])
def test_no_quantile_effect_is_stated_as_certain(judge, covers, kind):
    rng = np.random.default_rng(0)
    arm = rng.integers(0, 2, 2000)
    some = rng.random(2000) < 0.3 + 0.4 * arm
    spend = some * {"binary": 1, "mostly zero": rng.lognormal(size=2000), "count": 1 + rng.poisson(1, 2000)}[kind]
    found = judge(pd.DataFrame({"x": rng.normal(size=2000), "arm": arm, "spend": spend})).metrics
    stated = found["quantile_effects"]["1"]
    assert all(effect["low"] < effect["high"] for effect in stated.values())
    assert "0.1" not in stated
    assert kind == "count" or bool(stated) == (kind != "binary")
    first = found["chance_effects"]["1"][0]
    assert first["above"] == 0
    assert covers(first, 0.4)
