"""The outcome's stack, for E[y | x, arm], and the noise's, for how far outcomes lie from that."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.additive import Additive
from ccn_tasks.model.learners.base import extended_relevance
from ccn_tasks.model.learners.bayesian_network import BayesianNetwork
from ccn_tasks.model.learners.boosting import Boosting
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.learners.deep_network import DeepNetwork
from ccn_tasks.model.learners.forest import Forest
from ccn_tasks.model.learners.log_scale import OnLogScale
from ccn_tasks.model.learners.logistic import Logistic
from ccn_tasks.model.learners.mars import Mars
from ccn_tasks.model.learners.ridge import Ridge
from ccn_tasks.model.learners.single_index import SingleIndex
from ccn_tasks.model.learners.users import UsersLearner, users_learners
from ccn_tasks.model.learners.with_propensity import WithPropensity
from ccn_tasks.model.link import Link
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.propensity import Propensity
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners, Stack, winsorised

NOISE_FLOOR = 0.15  # of the average noise: added to each row's, so that no few rows hold all the weight
LOG_PASSES = 2  # on a log scale the noise grows with the mean, so the first weights rest on a few large outcomes

OUTCOME_LEARNERS: Learners = {
    "boosting": Boosting(leaves=8, rate=0.12),
    CONSTANT: Constant(),
    "ridge": Ridge(),
    "logistic": Logistic(prior_sd=1.5),
    "additive": Additive(),
    "single index": SingleIndex(),
    "mars": Mars(robust=True),
    "forest": Forest(trees=16, leaf=2),
    "bayesian network": BayesianNetwork(),
    "deep network": DeepNetwork(),
}
ALSO_ON_LOG_SCALE = ("boosting", "additive", "deep network")
ALSO_WITH_PROPENSITY = ("mars",)
# The learners whose own differences between arms are candidates for the effect, as those of a user's learners are.
LENDERS = ("single index", "mars", "mars with e", "bayesian network", "deep network")
TAKEN_NAMES = ("stack", "flat arm", "process")  # of the contrasts and the dose's learner that the teachers add
NOISE_LEARNERS: Learners = {
    "boosting": Boosting(leaves=5, rate=0.15, leaf_weight=20),
    CONSTANT: Constant(),
    "additive": Additive(spike=0.7, size=0.5),
}


class Scaling(NamedTuple):
    """The mean and sd that standardise the prognostic score, which is a row's mean outcome averaged over the arms."""

    mean: float
    sd: float

    def appended(self, x: np.ndarray, prognosis: np.ndarray) -> np.ndarray:
        """Return the features, of shape (rows, features), with the standardised prognostic score as a last column."""
        return np.column_stack([x, ((prognosis - self.mean) / self.sd).astype(np.float32)])


@dataclass(frozen=True)
class Outcome:
    """The fitted stacks for the outcome's `means` under each arm, and for the `noise` around them.

    `noise` regresses the absolute residual, in the link's `noise_unit`, on the features and the prognostic score.
    """

    means: Stack
    noise: Stack
    link: Link
    scaling: Scaling
    lenders: tuple[str, ...]  # the learners whose contrasts an effect may borrow

    @classmethod
    def fit(cls, rows: Rows, e: np.ndarray, link: Link, learners: Learners = OUTCOME_LEARNERS) -> "Outcome":
        """Fit the means' and the noise's stacks, then reweight the first by row precision, with outliers clipped."""
        means = Stack.fit(learners, rows, limits=(link.least, link.most))
        for _ in range(LOG_PASSES if link.kind == "log" else 0):
            unit = link.noise_unit(NUMPY, (e * means.held_out).sum(0))
            means = _for_precision(means, rows, unit + np.median(unit))

        prognosis = (e * means.held_out).sum(0)
        scaling = Scaling(float(prognosis.mean()), float(prognosis.std()) + 1e-6)
        residual = (rows.y - rows.factual(means.held_out)) / link.noise_unit(NUMPY, prognosis)
        sizes = np.ones(len(rows)) if rows.binary else np.abs(winsorised(residual)) + 1e-6
        noise = Stack.fit(
            {CONSTANT: Constant()} if rows.binary else NOISE_LEARNERS,
            replace(rows, x=scaling.appended(rows.x, prognosis)).with_target(sizes),
            extended_relevance(means.relevance),
            limits=(0.1 * np.median(sizes), sizes.max()),
        )
        lenders = tuple(name for name in means.fits if name in LENDERS or isinstance(learners[name], UsersLearner))
        outcome = cls(means, noise, link, scaling, lenders)
        return replace(outcome, means=_for_precision(means, rows, outcome.held_out_sd(prognosis)))

    def held_out_sd(self, prognosis: np.ndarray) -> np.ndarray:
        """Return each training row's held-out noise sd, up to a factor, plus a floor that keeps weights bounded."""
        sd = self.noise.held_out[0] * self.link.noise_unit(NUMPY, prognosis)
        return sd + NOISE_FLOOR * sd.mean()


def with_users_regressors(regressors: Any) -> Learners:
    """Return the default outcome learners plus the user's named regressors. A name in use raises `InputError`."""
    learners = users_learners(regressors)
    for name in learners:
        if name in TAKEN_NAMES or name.removeprefix("log ").removesuffix(" with e") in OUTCOME_LEARNERS:
            raise InputError(f"The stack already has a learner called {quote(name)}. Give yours another name.")
    return {**OUTCOME_LEARNERS, **learners}


def learners_for(learners: Learners, link: Link, run: Run) -> Learners:
    """Return the learners set up for this run. Under the log link, add copies of some that fit the log outcome."""
    running = {name: learner.within(run) for name, learner in learners.items()}
    logged = [name for name in ALSO_ON_LOG_SCALE if name in running and link.kind == "log"]
    return running | {f"log {name}": OnLogScale(running[name]) for name in logged}


def also_with_propensity(learners: Learners, propensity: Propensity) -> Learners:
    """Return the learners plus copies of some that also read the propensities, which would be noise to the rest."""
    names = [name for name in ALSO_WITH_PROPENSITY if name in learners]
    copies = {
        f"{name} with e": WithPropensity(learners[name], propensity.predict, propensity.held_out) for name in names
    }
    return {**learners, **copies}


def _for_precision(means: Stack, rows: Rows, sd: np.ndarray) -> Stack:
    fitted = rows.factual(means.held_out)
    tamed = fitted + sd * winsorised((rows.y - fitted) / sd)
    return means.reweighted(replace(rows, y=tamed, weight=rows.weight / sd**2))
