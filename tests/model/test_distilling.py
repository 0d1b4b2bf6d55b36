import numpy as np
import pandas as pd
import pytest
import torch
from studies import linear, shop

from ccn_tasks import FCCN
from ccn_tasks.model import distilling
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.student import choose

KINDS = {
    "real": lambda y: y,
    "binary": lambda y: (y > 0.5) * 1.0,
    "count": lambda y: np.random.default_rng(0).poisson(np.exp(1 + y / 4)),
    "mostly zero": lambda y: np.exp(y / 3) * (y + np.random.default_rng(0).normal(size=len(y)) > 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_network_is_much_nearer_the_ensemble_than_its_members_are(kind):
    (x, arm, y), new = linear(600, arms=3), linear(500, seed=1)[0]
    model = FCCN(steps=150).fit(x, arm, KINDS[kind](y + np.sin(2 * x[:, 2]))).model_
    assert model.members.recipes == ["distilled"]
    for single, whole in zip(model.predict(new).values(), model.ensemble.predict(new).values(), strict=True):
        middle = whole.quantile(0.4)
        for answer in (lambda law: law.mean(), lambda law, at=middle[None]: law.cdf(at)):
            error, spread = ((answer(law) - answer(whole.law)) ** 2 for law in (single.law, whole.members))
            assert error.mean() < 0.2 * whole.share @ spread.mean(1)


def test_the_ensemble_stays_when_the_network_cannot_follow_it(shop_model, monkeypatch):
    ensemble = shop_model.model_.ensemble
    x = ensemble.encoder.features(shop())
    assert distilling.distil(ensemble, x).teacher is ensemble
    monkeypatch.setattr(distilling, "AIM", 1e6)  # a straight line, for an effect that is a step
    assert distilling.distil(ensemble, x) is ensemble


def test_a_category_too_rare_for_a_sample_of_the_rows_keeps_its_effect():
    x, arm, y = linear(600)
    table = pd.DataFrame(x).assign(rare=np.arange(600) < 30)
    ensemble = FCCN(steps=150).fit(table, arm, y + 4 * table["rare"]).model_.ensemble
    rows = ensemble.encoder.features(ensemble.frame(table))
    model = distilling.distil(ensemble, np.vstack([np.tile(rows[30:], (50, 1)), rows[:1]]))
    assert model.teacher
    np.testing.assert_allclose(*(each.predict(table[:30])[1].mean() for each in (model, ensemble)), atol=0.4)


def test_a_saved_model_keeps_its_ensemble(shop_model, tmp_path):
    shop_model.model_.save(tmp_path / "model.npz", "")
    loaded, table = Fitted.load(tmp_path / "model.npz"), shop(20, seed=1)
    assert not np.array_equal(loaded.effect(table), loaded.ensemble.effect(table))
    np.testing.assert_array_equal(loaded.effect(table), shop_model.effect(table))
    np.testing.assert_array_equal(loaded.ensemble.effect(table), shop_model.model_.ensemble.effect(table))


def test_only_inputs_that_are_needed_are_chosen():
    inputs = torch.randn(8, 2000, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    inputs[7] = 1e-7 * inputs[4]  # a pruned unit, which only a huge weight could use
    targets = torch.stack([3 * inputs[5] + 0.01 * inputs[3], inputs[4]])
    chosen, whiten = choose(inputs, targets, free=2, allowed=0.001)
    assert chosen == [0, 1, 5, 4]
    np.testing.assert_allclose((whiten @ inputs[chosen]).cov(correction=0), np.eye(4), atol=0.01)
