"""A user's own regressors in the stack."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from ccn_tasks import FCCN, InputError, load

QUICK = {"steps": 20, "members": 2}


def products(rows, seed=0):
    """The effect is a product of three covariates, which a cubic regression knows and the stack must search for."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.uniform(-1, 1, (rows, 3)), columns=["a", "b", "c"])
    arm = rng.integers(2, size=rows)
    effect = 6 * x.a * x.b * x.c
    return x, arm, x.a + arm * effect + rng.normal(0, 0.3, rows), effect


def polynomial():
    return {"polynomial": make_pipeline(PolynomialFeatures(4), LinearRegression())}


@pytest.mark.slow
def test_a_learner_that_knows_the_effect_teaches_it_to_the_bundle(tmp_path):
    x, arm, y, _ = products(600)
    new, *_, effect = products(500, seed=1)
    learners = polynomial()
    model = clone(FCCN(learners=learners)).fit(x, arm, y)
    assert model.stack_weights_["outcome"]["polynomial"] > 0.3
    assert model.stack_weights_["effect"].popitem()[1]["outcome's polynomial"] > 0.3
    assert sum(model.stack_weights_["outcome"].values()) == pytest.approx(1)
    assert not hasattr(model.learners["polynomial"][-1], "coef_")

    model.export(tmp_path)
    with_it, without = (np.std(each.effect(new) - effect) for each in (load(tmp_path), FCCN().fit(x, arm, y)))
    assert with_it < 0.8 * without


class Constantly(RegressorMixin, BaseEstimator):
    def __init__(self, value=0.0):
        self.value = value

    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.full(len(X), self.value)


@pytest.mark.parametrize("roles", [{}, {"dose": True}], ids=["arms", "dose"])
@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_the_learner_is_used_by_every_fit_and_named_if_it_fails(method, roles):
    x, arm, y, _ = products(300)
    model = FCCN(learners={"broken": Constantly(np.nan)}, **QUICK)
    given = np.random.default_rng(1).uniform(size=300) if roles else arm
    with pytest.raises(InputError, match='"broken" predicted values that are missing'):
        getattr(model, method)(x, given, y, **roles)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learners": [LinearRegression()]}, "must map names to regressors"),
        ({"learners": {"mine": LinearRegression}}, "must be an instance"),
        ({"learners": {"mine": LogisticRegression()}}, "even where the outcome is binary"),
        ({"learners": {"ridge": LinearRegression()}}, "already has a learner"),
        ({"learners": {"stack": LinearRegression()}}, "already has a learner"),
        ({"learners": polynomial(), "architecture": "paper"}, "no stack for them to join"),
    ],
)
def test_what_cannot_join_the_stack_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        FCCN(**settings).fit(*products(100)[:3])
