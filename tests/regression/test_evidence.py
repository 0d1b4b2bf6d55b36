import numpy as np
import pytest

from ccn_tasks.regression import evidence
from ccn_tasks.regression.rows import Rows


def curve(x):
    return np.sin(2 * x[:, 0]) + np.tanh(x[:, 0] + x[:, 1])


def fitted(noise, *, rows=800, columns=8, relevance=None):
    """The fit to `curve` plus a constant effect, and its errors in each arm on new rows."""
    rng = np.random.default_rng(0)
    x, new = rng.standard_normal((2, rows, columns), np.float32)
    arm = np.arange(rows) % 2
    y = curve(x) + arm + noise(rng, rows)
    table = Rows(x, arm, y, np.ones(rows), np.zeros(rows, int), 2, 4)
    relevance = np.ones(columns) if relevance is None else relevance
    found = evidence.fit(table, y, np.ones(rows), relevance, seed=0, steps=evidence.STEPS)
    return found, np.array([found.predict(new, np.array([[1], [1 - a], [a]])) - curve(new) - a for a in (0, 1)])


def normal(rng, rows):
    return rng.normal(0, 0.5, rows)


def test_idle_covariates_fade_and_a_constant_effect_stays_constant():
    found, errors = fitted(normal)
    by_column = evidence.parts(found.precision, 8)[0][0, :-1]
    assert np.median(by_column[2:]) > 100 * by_column[:2].max()
    assert errors.std() < 0.15
    assert (errors[1] - errors[0]).std() < 0.06


@pytest.mark.parametrize(
    "noise",
    [lambda rng, rows: rng.exponential(0.5, rows) - 0.5, lambda rng, rows: 0.2 * rng.standard_t(2.2, rows)],
    ids=["skewed", "heavy"],
)
def test_the_shape_of_the_noise_helps_and_does_not_move_the_level(noise):
    errors = fitted(noise)[1]
    assert errors.std() < fitted(normal)[1].std()
    assert np.abs(errors.mean(1)).max() < 0.1


def test_a_wide_table_is_cut_to_its_most_relevant_columns():
    found, errors = fitted(normal, rows=400, columns=300, relevance=np.r_[1.0, 1.0, np.full(298, 1e-4)])
    assert len(found.mode) <= evidence.MOST_WEIGHTS
    assert found.columns[:2].tolist() == [0, 1]
    assert errors.std() < 0.3
