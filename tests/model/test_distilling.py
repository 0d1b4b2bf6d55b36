import numpy as np
import pandas as pd
import pytest
from studies import linear, shop

from ccn_tasks import FCCN
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.nn.surface import distil
from ccn_tasks.model.nn.trunk import Size
from ccn_tasks.model.run import Run

pytestmark = pytest.mark.slow

KINDS = {
    "real": lambda y: y,
    "binary": lambda y: (y > 0.5) * 1.0,
    "count": lambda y: np.random.default_rng(0).poisson(np.exp(1 + y / 4)),
    "mostly zero": lambda y: np.exp(y / 3) * (y + np.random.default_rng(0).normal(size=len(y)) > 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_network_is_much_nearer_the_ensemble_than_its_members_are(kind):
    (x, arm, y), new = linear(400, arms=3), linear(500, seed=1)[0]
    model = FCCN(steps=80).fit(x, arm, KINDS[kind](y + np.sin(2 * x[:, 2]))).model_
    assert model.members.recipes == ["distilled"]
    for single, whole in zip(model.predict(new).values(), model.ensemble.predict(new).values(), strict=True):
        middle = whole.quantile(0.4)
        for answer in (lambda law: law.mean(), lambda law, at=middle[None]: law.cdf(at)):
            error, spread = ((answer(law) - answer(whole.law)) ** 2 for law in (single.law, whole.members))
            assert error.mean() < 0.2 * whole.share @ spread.mean(1)


def test_a_rare_value_keeps_its_effect():
    x, arm, y = linear(600)
    table = pd.DataFrame(x).assign(rare=np.arange(600) < 8)
    model = FCCN(steps=80).fit(table, arm, y + 6 * table["rare"]).model_
    assert model.teacher
    np.testing.assert_allclose(*(each.predict(table[:8])[1].mean() for each in (model, model.ensemble)), atol=0.4)


def test_a_saved_model_keeps_its_ensemble(shop_model):
    loaded, table = Fitted.from_bytes(shop_model.model_.to_bytes()), shop(20, seed=1)
    assert not np.array_equal(loaded.effect(table), loaded.ensemble.effect(table))
    np.testing.assert_array_equal(loaded.effect(table), shop_model.effect(table))
    np.testing.assert_array_equal(loaded.ensemble.effect(table), shop_model.model_.ensemble.effect(table))


@pytest.mark.parametrize(
    ("surface", "needs_trunk"),
    [(lambda x: x[:, 0] + np.abs(x[:, 1]), False), (lambda x: np.sin(2 * x[:, 0] + 2 * x[:, 1]), True)],
    ids=["additive", "tangled"],
)
def test_a_student_meets_its_tolerance_as_cheaply_as_it_can(surface, needs_trunk):
    x, new = np.random.default_rng(0).uniform(-1, 1, (2, 4000, 5)).astype(np.float32)
    student = distil(x, surface(x)[None], np.array([0.05]), [], np.ones(5), Size(32, 2, 5, 8, 150, 256), Run())
    assert (student.trunk is not None) == needs_trunk
    assert len(student.products) < 12
    assert np.std(student.predict(new)[0] - surface(new)) < 0.05
