"""Whom a treatment puts at risk, and what the student keeps of its teacher."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ccn_tasks import FCCN, load

pytestmark = pytest.mark.slow

NEW = pd.DataFrame({"a": 0.0, "frail": [0, 1], "c": 0.0})


def people(rows=3000):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"a": rng.normal(size=rows), "frail": rng.integers(2, size=rows), "c": rng.normal(size=rows)})
    return rng, x, rng.binomial(1, expit(x.a))


def spreads(outcomes):
    """(arms, rows of NEW): the sd of a normal that has the same quartiles."""
    return np.array([(each.quantile(0.75) - each.quantile(0.25)) / 1.349 for each in outcomes.values()])


def test_an_arm_spreads_the_outcome_of_the_frail_alone(tmp_path):
    rng, x, arm = people()
    model = FCCN().fit(x, arm, x.a + rng.normal(size=len(x)) * (1 + 2 * arm * x.frail))
    model.export(tmp_path)
    np.testing.assert_allclose(spreads(load(tmp_path).predict(NEW)), [[1, 1], [1, 3]], rtol=0.15)


def test_an_arm_skews_some_outcomes_up_and_others_down():
    rng, x, arm = people()
    skewed = (rng.exponential(size=len(x)) - 1) * (1 - 2 * x.frail)
    outcomes = FCCN().fit(x, arm, x.a + np.where(arm, skewed, rng.normal(size=len(x)))).predict(NEW)
    below_the_mean = [each.cdf(each.mean()) for each in outcomes.values()]
    np.testing.assert_allclose(below_the_mean, [[0.5, 0.5], [1 - 1 / np.e, 1 / np.e]], atol=0.06)


def test_an_arm_moves_the_chance_of_zero_and_not_the_mean():
    rng, x, arm = people()
    chance = np.where(arm * x.frail, 0.3, 0.8)
    y = (rng.random(len(x)) < chance) * rng.lognormal(0.3 * x.a, 0.5) / chance
    zeros = [each.cdf(0) for each in FCCN().fit(x, arm, y).predict(NEW).values()]
    np.testing.assert_allclose(zeros, [[0.2, 0.2], [0.2, 0.7]], atol=0.06)


def test_a_dose_spreads_the_outcome_of_the_frail_alone():
    rng, x, _ = people(2000)
    dose = rng.integers(4, size=len(x)) / 3
    model = FCCN(members=2).fit(x, dose, x.a + rng.normal(size=len(x)) * 3 ** (dose * x.frail), dose=True)
    np.testing.assert_allclose(spreads(model.predict(NEW, doses=[0, 1])), [[1, 1], [1, 3]], rtol=0.2)


def test_an_arm_spreads_the_censored_times_of_the_frail_alone():
    rng, x, arm = people()
    time = np.exp(2 + rng.normal(size=len(x)) * (0.2 + 0.4 * arm * x.frail))
    left = rng.uniform(2, 50, len(x))
    outcomes = FCCN().fit(x, arm, np.minimum(time, left), event=time <= left).predict(NEW)
    early = [each.cdf(np.exp(1.5)) for each in outcomes.values()]
    np.testing.assert_allclose(early, [[0.006, 0.006], [0.006, 0.202]], atol=0.05)


def test_an_arm_that_only_shifts_the_outcome_gives_everyone_one_spread_and_a_small_graph():
    rng, x, arm = people()
    model = FCCN().fit(x, arm, x.a + arm + rng.normal(size=len(x)))
    found = spreads(model.predict(x))
    assert np.log(found).std() < 0.06
    student = model.model_.network.student
    assert not any(surface.trunk for surface in (student.shared, student.shapes))


def test_the_student_grows_where_there_is_little_noise_and_its_gap_is_recorded(tmp_path):
    rng = np.random.default_rng(0)
    x, new = rng.uniform(-1, 1, (2, 1500, 4))

    def mean(x):
        return np.sin(3 * x[:, 0] * x[:, 1]) + (x[:, 2] > 0) * x[:, 3]

    FCCN().fit(x, np.arange(1500) % 2, mean(x) + rng.normal(0, 0.03, 1500)).export(tmp_path)
    bundle = load(tmp_path)
    assert bundle.manifest["study"]["student_over_teacher"] < 1.15
    assert np.std(bundle.predict(new)[0].mean() - mean(new)) < 0.06
