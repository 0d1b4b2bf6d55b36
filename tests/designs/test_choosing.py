"""Stating a design, working one out, and saying what was assumed."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.settings import Settings


def sample(table, **roles):
    return make_sample(table, Roles("arm", "y", **roles))


def design(table, **roles):
    return sample(table, **roles).notes["design"]


@pytest.fixture
def evaluate(stand_ins, monkeypatch):
    def run(table, model="StandIn", **roles):
        monkeypatch.setattr(cross_fitting, "fit", lambda rows, settings, **options: getattr(stand_ins, model)(rows))
        rows = sample(table, **roles)
        return cross_fitting.evaluate(rows, Goal.of(rows.arms), Settings())

    return run


def firms(confounding=1.0, size=6, seed=0):
    """The treatment adds 1. Strong firms get more of it."""
    rng = np.random.default_rng(seed)
    firm = np.arange(1800) // size
    level, x = rng.normal(size=1800)[firm], rng.normal(size=1800)
    arm = 1 * (rng.random(1800) < expit(confounding * level + 0.5 * x))
    return pd.DataFrame({"firm": firm, "x": x, "arm": arm, "y": x + arm + 1.5 * level + rng.normal(size=1800)})


def months(shown=lambda last: last, outcome=lambda y: y):
    """An offer that does nothing goes to those who spent little last month."""
    rng = np.random.default_rng(0)
    last, rows = outcome(1.25 * rng.normal(size=700)), []
    for _ in range(4):
        arm = 1 * (rng.random(700) < expit(-1.5 * (last - last.mean()) / last.std()))
        y = outcome(0.6 * last + rng.normal(size=700))
        rows.append(pd.DataFrame({"customer": range(700), "last": shown(last), "arm": arm, "y": y}))
        last = y
    return pd.concat(rows, ignore_index=True)


def test_two_comparisons_that_differ_are_both_given_and_nothing_is_clear_until_one_is_stated(evaluate):
    guessed = evaluate(firms(), cluster="firm")
    found = guessed.metrics["study"]["design"]["disagreement"]
    assert guessed.metrics["design"] == "within"
    assert found["within"]["low"] < 1 < found["within"]["high"] < found["observational"]["low"]
    assert not guessed.metrics["recommendation"]["clear"]
    assert "--design within" in repr(guessed) and "it depends on the design" in guessed.html()
    stated = evaluate(firms(), cluster="firm", design="within")
    assert stated.metrics["recommendation"]["clear"]
    assert stated.metrics["average_effect"] == guessed.metrics["average_effect"]
    assert 'The design is "within": among the rows of one "firm"' in repr(stated)
    assert evaluate(firms(), cluster="firm", design="observational").metrics["average_effect"]["1"]["low"] > 1.5


def test_two_comparisons_that_agree_raise_no_doubt(evaluate):
    assert evaluate(firms(confounding=0), cluster="firm").metrics["recommendation"]["clear"]


def test_the_estimates_say_whom_they_cover(evaluate):
    table = firms(size=2)
    mixed = table.groupby("firm")["arm"].nunique().eq(2).sum()
    evaluation = evaluate(table, cluster="firm", design="within")
    assert f'cover the {mixed} of 900 values of "firm"' in repr(evaluation)
    assert (len(evaluation.scores), evaluation.metrics["recommendation"]["people"]) == (2 * mixed, 1800)


@pytest.mark.parametrize("outcome", [lambda y: y, lambda y: 1.0 * (y > 0.3)])
def test_a_covariate_that_is_an_earlier_outcome_means_comparing_by_covariates(outcome):
    found = design(months(outcome=outcome), id="customer")
    assert found["name"] == "observational"
    assert '"last" holds an earlier outcome' in found["assumption"]


def test_an_offer_that_follows_an_earlier_outcome_that_the_table_lacks_is_no_clear_gain(evaluate):
    table = months(shown=lambda last: np.arange(700) % 5)
    metrics = evaluate(table.assign(y=table["y"] + table["arm"]), id="customer").metrics
    assert metrics["average_effect"]["1"]["low"] > 0
    assert not metrics["recommendation"]["clear"]


def test_clusters_that_are_never_treated_still_show_the_trend(evaluate):
    rng = np.random.default_rng(0)
    unit, year = np.repeat(range(200), 6), np.tile(range(6), 200)
    start = rng.choice([2, 3, 4, 99], 200)[unit]
    y = rng.normal(size=200)[unit] - 0.02 * start + 0.5 * year + (year >= start) + rng.normal(0, 0.3, 1200)
    table = pd.DataFrame({"unit": unit, "year": year, "arm": 1 * (year >= start), "y": y})
    metrics = evaluate(table, cluster="unit", design="within").metrics
    assert metrics["study"]["rows"] == 1200
    assert metrics["effect_on_treated"]["1"]["estimate"] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("dose", [False, True])
def test_treatments_that_never_meet_in_a_cluster_keep_its_variance(evaluate, dose):
    rng = np.random.default_rng(0)
    school = np.repeat(range(40), 30)
    table = pd.DataFrame({"school": school, "x": rng.normal(size=1200), "arm": 2 * (school % 2) + np.arange(1200) % 2})
    table["y"] = table.x + rng.normal(size=40)[school] + rng.normal(0, 0.5, 1200)
    metrics = evaluate(table, "DoseStandIn" if dose else "StandIn", cluster="school", dose=dose).metrics
    between = np.linalg.norm((table.y - table.x).groupby(school).mean().groupby(np.arange(40) % 2).sem())
    for key in ("average_effect", "effect_on_treated"):
        assert metrics[key]["2"]["se"] == pytest.approx(between, rel=0.25)
        assert metrics[key]["1"]["se"] < between / 4


def trial(level, seed, rows=600):
    """An honest trial, with covariates that are rare, skewed, or the same throughout a cluster."""
    rng = np.random.default_rng(seed)
    site = np.sort(rng.integers(60, size=rows))
    table = pd.DataFrame({"site": site, "rare": 1 * (rng.random(rows) < 0.02), "skewed": rng.lognormal(0, 2, rows)})
    table = table.assign(urban=site % 2, size=rng.normal(size=60)[site], town=rng.choice(list("abcdefgh"), rows))
    chance = np.where(table["urban"], 0.6, 0.15)
    by_row, by_site = rng.random(rows), rng.random(60)[site]
    arm, roles = {
        "row": (by_row < 0.1, {"ignore": ["site"]}),
        "cluster": (by_site < 0.5, {"cluster": "site"}),
        "blocks": (by_row < chance, {"cluster": "site"}),
        "recorded": (by_row < chance, {"propensity": ["1:p"], "ignore": ["site"]}),
        "stratum": (by_site < chance, {"cluster": "site", "allow": ["urban"]}),
    }[level]
    table = table.assign(arm=1 * arm, y=rng.normal(size=rows), **({"p": chance} if level == "recorded" else {}))
    return table, roles | {"design": "randomised"}


LEVELS = ("row", "cluster", "blocks", "recorded", "stratum")


def test_under_one_honest_trial_in_a_hundred_is_refused():
    refused = 0
    for seed in range(200):
        table, roles = trial(LEVELS[seed % 5], seed)
        try:
            sample(table, **roles)
        except InputError as error:
            refused += "randomised trial" in str(error)
    assert refused < 2


@pytest.mark.parametrize("level", LEVELS)
def test_a_column_that_follows_the_arm_is_refused_by_name(level):
    table, roles = trial(level, 0, rows=1500)
    table["visits"] = table["arm"] + np.random.default_rng(1).normal(size=1500)
    with pytest.raises(InputError, match=r'chance: "visits"\. .*--ignore.*--allow.*--propensity.*--cluster'):
        sample(table, **roles)
    assert design(table, **roles | {"ignore": [*roles.get("ignore", ()), "visits"]})["name"] == "randomised"


def classes(seed):
    """One of each school's two classes is drawn to be treated. A salary belongs to the teacher of one class."""
    rng = np.random.default_rng(seed)
    room = np.repeat(np.arange(80), 15)
    table = pd.DataFrame({"school": room // 2, "salary": rng.normal(size=80)[room], "age": rng.normal(size=1200)})
    return table.assign(arm=(room + rng.integers(2, size=40)[room // 2]) % 2, y=rng.normal(size=1200))


def test_a_trial_of_classes_within_schools_is_not_refused_for_its_teachers():
    for seed in range(20):
        assert design(classes(seed), cluster="school", design="randomised")["identification"] == "Blocks"


def test_a_trial_of_classes_is_still_refused_for_a_column_that_follows_the_arm():
    table = classes(0)
    with pytest.raises(InputError, match='chance: "age"'):
        sample(table.assign(age=table["age"] + table["arm"]), cluster="school", design="randomised")
    with pytest.raises(InputError, match='"code" all but gives away the treatment'):
        sample(table.assign(code=table["arm"] + 2 * (table["school"] % 5)), cluster="school")


def test_a_stratum_that_nobody_named_is_refused():
    table, _ = trial("blocks", 0)
    with pytest.raises(InputError, match='"urban"'):
        sample(table, ignore=["site"], design="randomised")


@pytest.mark.parametrize("given", ["0.3", "1:0.3", "30%", "0:0.7"])
def test_a_number_may_stand_for_the_propensity(given):
    table = firms().assign(arm=1 * (np.random.default_rng(1).random(1800) < 0.3))
    np.testing.assert_allclose(sample(table, ignore=["firm"], propensity=[given]).propensity, [[0.7, 0.3]] * 1800)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"design": "blocked"}, 'design must be one of "auto", "randomised"'),
        ({"design": "within", "ignore": ["firm"]}, "Name that column with --cluster"),
        ({"design": "within", "cluster": "arm"}, "needs the treatment to vary within"),
        ({"design": "within", "cluster": "firm", "propensity": ["0.5"]}, "cannot take a propensity too"),
        ({"propensity": ["1:0.9"], "ignore": ["firm"]}, "gives every row a chance of 0.1"),
        ({"propensity": ["50"]}, "strictly between 0 and 1"),
    ],
)
def test_a_design_that_cannot_be_is_refused(roles, message):
    with pytest.raises(InputError, match=message):
        sample(firms(), **roles)


@pytest.mark.slow
def test_a_fit_says_what_it_assumed_and_its_bundle_keeps_that(ccn, tmp_path):
    firms().to_csv(tmp_path / "firms.csv", index=False)
    fit = ["fit", tmp_path / "firms.csv", "--treatment", "arm", "--outcome", "y", "--cluster", "firm", "--steps", 3]
    printed = ccn(*fit, "--members", 2, "-o", tmp_path / "bundle")
    assert 'The design was not stated, and is taken to be "within"' in printed
    assert "Warning: The answer depends on the design" in printed
    assert load(tmp_path / "bundle").study["design"]["name"] == "within"
    assert '"x"' in ccn(*fit, "--design", "Randomized", "-o", tmp_path / "other", fails=True)
    coin = firms().drop(columns="firm").assign(arm=np.arange(1800) % 2)
    assert FCCN(steps=3, members=2).fit(coin, "arm", "y", propensity=0.5).design_ == "recorded"


def test_pairs_that_lose_a_partner_are_stood_for_by_pairs_like_them(evaluate):
    rng = np.random.default_rng(0)
    pair = np.arange(6000) // 2
    high, level = rng.integers(2, size=6000)[pair], rng.normal(size=6000)[pair]
    arm = (np.arange(6000) + rng.integers(2, size=6000)[pair]) % 2
    y = level + 2 * high * arm + rng.normal(0, 0.3, 6000)
    y[rng.random(6000) < np.where(high * arm, 0.6, 0.05)] = np.nan
    table = pd.DataFrame({"pair": pair, "high": high, "arm": arm, "y": y})
    metrics = evaluate(table, cluster="pair", design="randomised").metrics
    assert metrics["average_effect"]["1"]["estimate"] == pytest.approx(2 * high.mean(), abs=0.05)
    assert f"missing for {np.isnan(y).sum():,} of 6,000 rows" in " ".join(metrics["verdict"]["details"])
