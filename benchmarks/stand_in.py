"""A model that fits in milliseconds, so that an evaluation can be repeated on hundreds of data sets."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.missing import margin
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor, make_law
from ccn_tasks.outcome.support import Support


class StandIn(Predictor):
    """A ridge regression with normal errors for each arm, and a logit for the arm. A `step` rounds the outcome."""

    def __init__(self, sample: Sample, step: float | None = None) -> None:
        self.encoder = Encoder.learn(sample.covariates)
        self.support = Support(0.0, 1.0, step=step)
        self.arms = sample.arms
        self.members = Members(["ridge"], [1.0], 1, np.bincount(sample.arm).tolist())
        self.study = {}
        x = self.encoder.features(sample.covariates).astype(float)
        self.logit = LogisticRegression().fit(x, sample.arm, sample.weight)
        self.lines = []
        for rows in (sample.arm == arm for arm in range(len(sample.arms))):
            line = Ridge().fit(x[rows], sample.y[rows], sample.weight[rows])
            variance = np.var(sample.y[rows] - line.predict(x[rows])) - (step or 0) ** 2 / 6  # less the rounding's
            self.lines.append((line.coef_, line.intercept_, np.sqrt(variance)))

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        x, supported = self.encoder.matrix(cells)
        ones = np.ones((1, 1, len(x)))
        laws = [
            make_law(NUMPY, self.support, ones, ones * (x @ slopes + intercept), ones * noise)
            for slopes, intercept, noise in self.lines
        ]
        return laws, np.tile(supported, (len(laws), 1))

    def propensities(self, covariates: pd.DataFrame) -> np.ndarray:
        return self.logit.predict_proba(self.encoder.features(covariates))


class JointStandIn(StandIn):
    """A `StandIn` for each of several outcomes, which it takes to be independent."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(margin(sample, 0))
        self.further = [StandIn(margin(sample, at)) for at in sample.outcomes if at]
        self.copula = np.tile(np.eye(len(sample.outcomes)), (len(sample.arms), 1, 1))

    @property
    def supports(self) -> list[Support]:
        return [each.support for each in (self, *self.further)]

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        first, supported = super().laws(cells)
        return self.joined([first, *(each.laws(cells)[0] for each in self.further)]), supported


class DoseStandIn(StandIn):
    """One ridge regression, on the features times a parabola in the dose, and a logit for the group of doses."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        self.unit = sample.dose.std()
        design = self._design(self.encoder.features(sample.covariates), sample.dose)
        self.line = Ridge().fit(design, sample.y, sample.weight)
        self.noise = np.std(sample.y - self.line.predict(design))

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        _, supported = self.encoder.matrix(cells)
        laws = [self.laws_at(cells, np.full(len(supported), dose))[0] for dose in self.arms.values]
        return laws, np.tile(supported, (len(laws), 1))

    def laws_at(self, cells: Cells, dose: np.ndarray) -> list[Law]:
        mean = self._design(self.encoder.matrix(cells)[0], dose) @ self.line.coef_ + self.line.intercept_
        ones = np.ones((1, 1, len(dose)))
        return [make_law(NUMPY, self.support, ones, ones * mean, ones * self.noise)]

    def _design(self, x: np.ndarray, dose: np.ndarray) -> np.ndarray:
        features = np.column_stack([np.ones(len(x)), x])
        return np.hstack([features * (dose[:, None] / self.unit) ** power for power in range(3)])
