import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from studies import linear, shop

from ccn_tasks import CCN, FCCN, InputError, load
from ccn_tasks.arrays import NUMPY
from ccn_tasks.datasets import benchmarks, ihdp, truth
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.stacks import shape

pytestmark = pytest.mark.slow

X, ARM, Y = linear()
PAPER = {"architecture": "paper", "steps": 30}
EVERY = {
    "FCCN": FCCN(steps=20, members=2),
    "CCN": CCN(steps=20, members=2),
    "S-learner": FCCN(learner="S", steps=20, members=2),
    "paper": FCCN(**PAPER),
    "paper CCN, S-learner, learned f": CCN(learner="S", z="learned", **PAPER),
}


@pytest.mark.parametrize("estimator", EVERY.values(), ids=EVERY)
def test_every_architecture_keeps_the_contract(estimator, tmp_path):
    def global_state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    before, few = global_state(), X[:6]
    model = clone(estimator).fit(X, ARM, Y)
    assert global_state() == before
    outcome = model.predict(few)[1]
    assert np.all(np.diff(outcome.cdf(np.linspace(-9, 9, 50)[:, None]), axis=0) >= -1e-12)
    assert outcome.sample(7, seed=0).shape == (7, 6)
    np.testing.assert_array_equal(model.effect(few), clone(estimator).fit(X, ARM, Y).effect(few))
    assert not np.array_equal(model.effect(few), clone(estimator).set_params(seed=1).fit(X, ARM, Y).effect(few))

    model.export(tmp_path / "bundle")
    scores = model.decide(few, "y > x0", quantiles=[0.3])
    pd.testing.assert_frame_equal(load(tmp_path / "bundle").decide(few, "y > x0", quantiles=[0.3]), scores, atol=1e-4)
    np.testing.assert_array_equal(Fitted.from_bytes(model.model_.to_bytes()).effect(few), model.effect(few))


def test_accuracy_on_ihdp():
    drawn = ihdp.simulate(pd.read_csv(ihdp.TABLE), 1001)
    train, rows = drawn[~drawn["test"]], benchmarks.held_out(drawn)
    model = FCCN().fit(train[ihdp.COVARIATES], train["treatment"], train["outcome"])
    found = truth.model_metrics("ihdp", list(model.predict(rows).values()), rows)
    assert found["pehe"] < 0.4
    assert truth.true_model_metrics("ihdp", rows)["ll"] - found["ll"] < 0.08


def test_steps_and_interactions_are_found():
    rng = np.random.default_rng(0)
    x, arm = rng.normal(size=(1500, 8)), rng.integers(0, 2, 1500)
    effect = 2.0 * (x[:, 0] > 0.3) * (x[:, 1] < 0)
    model = FCCN(steps=250).fit(x, arm, x[:, 2] * x[:, 3] + arm * effect + 0.5 * rng.normal(size=1500))
    assert np.sqrt(np.mean((model.effect(x) - effect) ** 2)) < 0.2


@pytest.mark.parametrize("learner", ["T", "S"])
def test_many_arms(learner):
    x, arm, y = linear(1500, arms=5)
    effects = FCCN(learner=learner, steps=250, members=3).fit(x, arm, y).effect(x)
    assert list(effects) == [1, 2, 3, 4]
    assert np.sqrt(np.mean((effects.to_numpy() - np.outer(1 + x[:, 1], [1, 2, 3, 4])) ** 2)) < 0.35


def test_twenty_arms_go_through_to_the_bundle(tmp_path):
    x, arm, y = linear(600, arms=20)
    FCCN(steps=20).fit(x, arm, y).export(tmp_path)
    assert load(tmp_path).decide(x[:3]).shape == (3, 45)


def features(model):
    fitted = model.model_
    return fitted.representation.features(fitted.encoder.cells(fitted.frame(X))).T


def test_the_wass_loss_balances_phi_w(monkeypatch):
    monkeypatch.setattr(shape, "DEGREES", ())

    def gap(alpha):
        # x0 sets the skew alone, and with e hidden and no stacks of shapes, only phi_W can tell g of it.
        y = np.sign(X[:, 0]) * (np.random.default_rng(0).exponential(size=len(Y)) - 1)
        model = FCCN(alpha=alpha, beta=0, steps=120, members=2).fit(X, ARM, y)
        phi_w = model.model_.network.g.represent(NUMPY, features(model))
        return np.linalg.norm(phi_w[:, ARM == 1].mean(1) - phi_w[:, ARM == 0].mean(1))

    assert gap(10) < 0.6 * gap(0)
    assert gap(0) > 0.1


def test_in_the_papers_network_the_wass_loss_balances_phi_w_and_the_assign_loss_teaches_e():
    def measured(alpha, beta):
        model = FCCN(alpha=alpha, beta=beta, architecture="paper", steps=200).fit(X, ARM, Y)
        s = model.model_.paper.represent(NUMPY, features(model)[:4])[0]
        gap = np.linalg.norm(s[:25, ARM == 1].mean(1) - s[:25, ARM == 0].mean(1))
        return gap, -np.log(np.where(ARM, s[-1], 1 - s[-1])).mean()

    (gap, loss), (gap_with, loss_with) = measured(0, 0), measured(1000, 1)
    assert gap_with < 0.6 * gap
    assert loss_with < loss - 0.03


def test_a_learned_f_is_trained():
    uniform, learned = (CCN(z=z, **PAPER).fit(X, ARM, Y).model_.paper.f[0] for z in ("uniform", "learned"))
    assert not np.array_equal(uniform.vector(), learned.vector())


def test_a_batch_may_lack_an_arm():
    arm = (np.arange(len(X)) < 10).astype(int)
    assert np.isfinite(FCCN(**PAPER).fit(X, arm, Y).effect(X[:3])).all()


def test_weights_count():
    group = np.arange(len(X)) % 2
    model = FCCN(steps=200).fit(X, ARM, Y + 3 * group * ARM, sample_weight=np.where(group, 9, 1))
    assert model.effect(X).mean() == pytest.approx(1 + X[:, 1].mean() + 2.7, abs=0.25)


def test_named_arms_and_messy_covariates(shop_model):
    cohort = shop(300, seed=1)
    assert (shop_model.arms_, shop_model.reference_) == (["control", "E-Mail"], "control")
    assert shop_model.covariates_ == ["age", "income", "joined", "member", "region"]
    scores = shop_model.decide(cohort.iloc[:, ::-1].assign(extra=1))
    assert list(scores) == [
        "id",
        "decision",
        "gain",
        "utility_control",
        "utility_E-Mail",
        "mean_control",
        "mean_E-Mail",
        "supported",
        "uplift",
        "cost",
    ]
    assert ((scores["decision"] == "E-Mail") == (cohort["age"] > 45)).mean() > 0.95


def test_strange_rows_are_scored_calmly_and_marked(shop_model):
    cohort = shop(3).assign(region=["Mars", "North", "North"], income=[10.0, 1e300, 10.0], age=[30, 30, -1e12])
    scores = shop_model.decide(cohort)
    assert not scores["supported"].any()
    assert scores["mean_control"].between(0, 30).all()


def test_rows_without_overlap_are_unsupported():
    rng = np.random.default_rng(0)
    arm = (2.5 * X[:, 0] + rng.logistic(size=len(X)) > 0).astype(int)
    supported = FCCN(steps=20).fit(X, arm, Y).decide(np.array([[0, 0, 0, 0], [2.5, 0, 0, 0]]))["supported"]
    assert supported.tolist() == [True, False]


def test_mistakes_are_explained():
    with pytest.raises(NotFittedError):
        FCCN().predict(X)
    with pytest.raises(InputError, match="a value for each of X's 800 rows"):
        FCCN().fit(X, ARM[:5], Y)
    with pytest.raises(InputError, match="architecture must be one of"):
        FCCN(architecture="deep").fit(X, ARM, Y)
    model = FCCN(steps=5).fit(X, np.where(ARM, "b", "a"), Y)
    with pytest.raises(InputError, match="needs a reference arm"):
        model.effect(X)
    with pytest.raises(InputError, match="must have 4 columns"):
        model.predict(X[:, :3])
