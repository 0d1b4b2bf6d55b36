import numpy as np
import pandas as pd
import pytest
from studies import linear

from ccn_tasks import CCN, FCCN, load
from ccn_tasks.model.fitted import Fitted

pytestmark = pytest.mark.slow


def tangled(rows, seed=0):
    """An outcome that no few terms can follow, with a category of many levels, under curved assignment."""
    rng, levels = np.random.default_rng(seed), np.random.default_rng(0).normal(size=60)
    x, shop = rng.uniform(-1, 1, (rows, 3)), rng.integers(60, size=rows)
    base = np.sin(3 * (x[:, 0] + x[:, 1] + x[:, 2] ** 2)) * (1 + 0.5 * levels[shop])
    arm, effect = (base + rng.logistic(size=rows) > 0).astype(int), 0.3 * (x[:, 1] > 0)
    table = pd.DataFrame(x).assign(shop=[f"s{each}" for each in shop])
    return table, arm, base + arm * effect + 0.1 * rng.normal(size=rows), base, effect


def test_a_tangled_outcome_is_followed_and_its_effect_stays_simple(tmp_path):
    model = FCCN(steps=300, members=2).fit(*tangled(3000)[:3])
    table, _, _, base, effect = tangled(500, seed=1)
    assert np.sqrt(np.mean((model.predict(table)[0].mean() - base) ** 2)) < 0.25 * base.std()
    assert np.sqrt(np.mean((model.effect(table) - effect) ** 2)) < 0.08

    table.loc[:5, "shop"] = "a new shop"
    model.export(tmp_path)
    np.testing.assert_allclose(load(tmp_path).effect(table), model.effect(table), atol=2e-3)
    np.testing.assert_array_equal(Fitted.from_bytes(model.model_.to_bytes()).effect(table), model.effect(table))


def test_a_straight_outcome_needs_no_trunk():
    assert FCCN(steps=40, members=2).fit(*linear(2600)).model_.network.student.shared.trunk is None


def test_another_seed_or_a_few_more_rows_move_the_effects_by_a_small_part_of_their_spread():
    x, arm, y = linear(1000)
    effects = FCCN(steps=20).fit(x, arm, y).effect(x)
    assert np.std(FCCN(steps=20, seed=1).fit(x, arm, y).effect(x) - effects) < 0.04 * effects.std()
    assert np.std(FCCN(steps=20).fit(x[5:], arm[5:], y[5:]).effect(x) - effects) < 0.04 * effects.std()


def test_a_small_arm_at_one_site_spoils_no_other_and_gets_no_wild_mean():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=1500), "site": rng.choice(list("PQRS"), 1500)})
    arm = np.where((table.site == "P") & (rng.random(1500) < 0.06), 2, rng.integers(2, size=1500))
    y = np.exp(0.6 * table.a + 0.5 * (arm == 1) + rng.normal(size=1500))
    means = {at: outcome.mean().mean() for at, outcome in FCCN(steps=60).fit(table, arm, y).predict(table).items()}
    untreated = np.exp(0.18 + 0.5)
    assert means[1] - means[0] == pytest.approx(untreated * np.expm1(0.5), abs=0.35)
    assert 0.5 * untreated < means[2] < 2 * untreated


@pytest.mark.parametrize("estimator", [FCCN(), CCN(), FCCN(learner="S")], ids=["FCCN", "CCN", "S-learner"])
def test_three_arms_and_a_binary_outcome_reach_the_graph(estimator, tmp_path):
    x, arm, y = linear(300, arms=3)
    estimator.set_params(steps=20, members=2).fit(x, arm, y > 1).export(tmp_path)
    np.testing.assert_allclose(load(tmp_path).effect(x), estimator.effect(x), atol=1e-3)


def test_the_number_of_cores_changes_nothing_and_no_thread_prints(monkeypatch, capfd):
    def fitted(cores):
        monkeypatch.setattr("pyarrow.cpu_count", lambda: cores)
        return FCCN(steps=15).fit(table, arm, y).effect(table)

    table, arm, y, *_ = tangled(300)
    np.testing.assert_array_equal(fitted(1), fitted(4))
    assert capfd.readouterr() == ("", "")


def test_a_large_effect_in_a_small_group_is_not_taken_for_outliers():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=1000), "rare": np.arange(1000) < 20})
    arm = np.arange(1000) % 2
    effects = FCCN(steps=20).fit(table, arm, table.a + 5 * arm * table.rare + 0.2 * rng.normal(size=1000)).effect(table)
    assert effects[:20].mean() == pytest.approx(5, abs=0.6)


def test_each_of_many_levels_has_a_mean_of_its_own_beside_a_slope():
    rng = np.random.default_rng(0)
    county, level = rng.integers(70, size=1000), rng.normal(size=70)
    table = pd.DataFrame({"county": [f"c{each}" for each in county], "a": level[county] + 0.3 * rng.normal(size=1000)})
    mean = table.a - level[county]
    model = FCCN(steps=20).fit(table, np.arange(1000) % 2, mean + 0.03 * rng.normal(size=1000))
    assert np.std(model.predict(table)[0].mean() - mean) < 0.05
