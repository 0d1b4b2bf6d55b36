import numpy as np
import pandas as pd
import pytest
from studies import linear

from ccn_tasks import CCN, FCCN, load
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.regression import threads

pytestmark = pytest.mark.slow


def tangled(rows, seed=0):
    """An outcome that no few terms can follow, with a category of many levels, under curved assignment."""
    rng, levels = np.random.default_rng(seed), np.random.default_rng(0).normal(size=60)
    x, shop = rng.uniform(-1, 1, (rows, 3)), rng.integers(60, size=rows)
    base = np.sin(3 * (x[:, 0] + x[:, 1] + x[:, 2] ** 2)) * (1 + 0.5 * levels[shop])
    arm, effect = (base + rng.logistic(size=rows) > 0).astype(int), 0.3 * (x[:, 1] > 0)
    table = pd.DataFrame(x).assign(shop=[f"s{each}" for each in shop])
    return table, arm, base + arm * effect + 0.1 * rng.normal(size=rows), base, effect


def test_held_out_rows_choose_the_baseline_and_the_effect_stays_sparse(tmp_path):
    model = FCCN(steps=300, members=2).fit(*tangled(3000)[:3])
    table, _, _, base, effect = tangled(500, seed=1)
    assert model.model_.architecture.baseline
    assert np.sqrt(np.mean((model.predict(table)[0].mean() - base) ** 2)) < 0.25 * base.std()
    assert np.sqrt(np.mean((model.effect(table) - effect) ** 2)) < 0.08

    table.loc[:5, "shop"] = "a new shop"
    model.export(tmp_path)
    np.testing.assert_allclose(load(tmp_path).effect(table), model.effect(table), atol=2e-3)
    np.testing.assert_array_equal(Fitted.from_bytes(model.model_.to_bytes()).effect(table), model.effect(table))


def test_a_straight_outcome_needs_no_baseline():
    assert FCCN(steps=40, members=2).fit(*linear(2600)).model_.architecture.baseline is None


@pytest.mark.parametrize("estimator", [FCCN(), CCN(), FCCN(learner="S")], ids=["FCCN", "CCN", "S-learner"])
def test_three_arms_and_a_binary_outcome_reach_the_graph(estimator, on_baseline, tmp_path):
    x, arm, y = linear(300, arms=3)
    estimator.set_params(steps=20, members=2).fit(x, arm, y > 1).export(tmp_path)
    np.testing.assert_allclose(load(tmp_path).effect(x), estimator.effect(x), atol=1e-3)


def test_the_number_of_cores_changes_nothing(on_baseline, monkeypatch):
    def fitted(cores):
        monkeypatch.setattr(threads, "cpu_count", lambda: cores)
        return FCCN(steps=15).fit(table, arm, y).effect(table)

    table, arm, y, *_ = tangled(300)
    np.testing.assert_array_equal(fitted(1), fitted(4))
