"""An offer that is not always taken up."""

import numpy as np
import pandas as pd
import pytest
from studies import offers

from ccn_tasks import FCCN, InputError, load
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.decision.goal import Goal
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.evaluation import cross_fitting
from ccn_tasks.evaluation.cross_fitting import evaluate_fold
from ccn_tasks.evaluation.estimates.compliers import ratio
from ccn_tasks.intervals import Averager
from ccn_tasks.model.fitted import Fitted

pytestmark = pytest.mark.xdist_group("compliance")
ROLES = Roles("arm", "saved", received="took")
PEOPLE = offers(300, seed=1)[["age", "town"]]


@pytest.fixture(scope="module")
def model():
    return FCCN(steps=40).fit(offers(), "arm", "saved", received="took")


def test_each_persons_effect_is_free_of_the_bias_of_choosing(model, tmp_path):
    effects = model.complier_effect(PEOPLE)
    assert np.abs(effects - 2 - 2 * PEOPLE["age"]).mean() < 0.3  # takers against the rest would be off by 0.8
    assert model.effect(PEOPLE).mean() == pytest.approx(1, abs=0.2)
    model.model_ = Fitted.from_bytes(model.model_.to_bytes())
    model.export(tmp_path)
    assert load(tmp_path).complier_effect(PEOPLE) == pytest.approx(effects, abs=1e-3)
    assert load(tmp_path).complier_effect(PEOPLE[:0]).shape == model.complier_effect(PEOPLE[:0]).shape == (0,)
    with pytest.raises(InputError, match="no effect on compliers for take-up itself"):
        load(tmp_path).complier_effect(PEOPLE, outcome="took")


def test_a_cost_falls_only_on_those_who_take_it(model):
    scores = model.decide(PEOPLE, "saved - 2 * took", cost="10 * took", budget=250)
    assert (scores["mean_took_control"] == 0).all()
    assert scores["mean_took_invite"].mean() == pytest.approx(0.5, abs=0.05)
    invited = scores["decision"] == "invite"
    assert 245 < scores["cost"].sum() == pytest.approx(10 * scores["mean_took_invite"][invited].sum())
    assert PEOPLE["age"][invited].min() > 0.3


def test_an_evaluation_gives_the_effects_on_compliers_with_their_assumptions(model):
    table = offers(1200, seed=2)
    sample = make_sample(table.assign(took=table["took"][table.index % 10 > 0]), ROLES)
    goal = Goal.of(sample.arms)
    halves = [evaluate_fold(model.model_, sample, sample.key % 2 == half, goal) for half in (0, 1)]
    evaluation = cross_fitting.assemble(sample, goal, halves)
    metrics = evaluation.metrics

    rng = np.random.default_rng(0)
    age, noise = rng.uniform(-1, 1, 200_000), rng.normal(size=200_000)
    complies = rng.random(len(age)) < 1 / (1 + np.exp(-2 * noise))
    treated, untreated = (2 + 3 * age + noise)[complies], (age + noise)[complies]
    pairs = [(metrics["compliance"]["invite"], 0.5), (metrics["complier_effect"]["invite"], 2)]
    for level, effect in metrics["complier_quantile_effects"]["invite"].items():
        pairs.append((effect, np.quantile(treated, float(level)) - np.quantile(untreated, float(level))))
    assert len(pairs) == 7
    for found, truth in pairs:
        assert abs(found["estimate"] - truth) < 3 * found["se"]
    assert np.median([found["se"] for found, _ in pairs]) < 0.3  # few rows show the tails of untreated compliers
    assert "monotonicity" in str(evaluation)
    assert "What does taking it do" in evaluation.html()


@pytest.mark.parametrize("strength", [0.0, 0.05, 0.5])
def test_the_interval_holds_however_weak_the_instrument(strength):
    rng = np.random.default_rng(0)
    average = Averager.of(np.ones(400), np.arange(400))
    intervals = []
    for first, second in rng.normal(size=(400, 2, 400)):
        intervals.append(ratio(average, 2 * (strength + first) + 0.95 * first + 0.3 * second, strength + first, 100.0))
    found = pd.DataFrame(intervals)
    assert ((found["low"] <= 2) & (found["high"] >= 2)).mean() > 0.92
    assert found["bounded"].all() if strength == 0.5 else found["bounded"].mean() < 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"took": lambda table: table.index % 2}, 'must move take-up, but "took" differs between its arms by no more'),
        ({"took": 0}, 'needs 10 rows who took the treatment, but "took" has 0'),
        ({"took": lambda table: table.index % 3}, "must move take-up"),  # an amount, which the offer leaves alone
        ({"arm": lambda table: table["arm"].replace("control", "letter")}, "needs a reference arm"),
    ],
)
def test_bad_take_up_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        make_sample(offers(400).assign(**change), ROLES)


def test_an_effect_on_compliers_needs_the_take_up(shop_model):
    with pytest.raises(InputError, match="received=COLUMN"):
        shop_model.complier_effect(PEOPLE)
