"""A seeded sample of the placebo benchmark: confounded studies in which the treatment does nothing."""

import numpy as np
import pytest

SAMPLE = [
    (("two arms", "observed", "within", "row"), 3),
    (("two arms", "late entry", "recorded", "row"), 30),
    (("three arms", "censored", "within", "both"), 3),
    (("offer", "observed", "randomised", "row"), 30),
    (("dose", "observed", "within", "row"), 3),
    (("two arms", "observed", "roll-out", "row"), 30),
]


@pytest.fixture(scope="module")
def placebo(stand_ins):
    from benchmarks import placebo

    return placebo


@pytest.mark.slow
@pytest.mark.parametrize(("combination", "size"), SAMPLE, ids=lambda each: str(each))
def test_the_fit_finds_no_effect_on_a_mean_a_chance_or_a_cvar(placebo, combination, size):
    rows = 2400 if "observed" in combination else 12_000  # censored times say less, and are quick to fit
    rows *= 8 if "roll-out" in combination else 1  # a unit's eight periods are one observation of its trend
    case = placebo.study(placebo.Combination(*combination), size, seed=0, rows=rows)
    biases = {name: abs(ours / unadjusted) for name, (ours, unadjusted) in placebo.fitted(case, members=2).items()}
    assert max(biases.values()) < placebo.ALLOWED_BIAS, biases


@pytest.mark.slow
@pytest.mark.parametrize(("combination", "size"), [SAMPLE[2], SAMPLE[3]], ids=lambda each: str(each))
def test_the_evaluation_finds_none_either(placebo, combination, size):
    case = placebo.study(placebo.Combination(*combination), size, seed=0, rows=1200)
    intervals = [each for kind in placebo.evaluated(case, steps=5, members=2).values() for each in kind]
    assert np.max([abs(each["estimate"]) / each["se"] for each in intervals]) < 3
