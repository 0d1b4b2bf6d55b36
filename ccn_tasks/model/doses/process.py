"""A Gaussian process over the covariates and the dose, in which people differ in the size of one learned curve.

    y = baseline(x) + curve(t) + profile(t) * response(x) + interaction(x, t) + noise

The profile is a spline, as in a linear model of coregionalisation. It, each part's size, and a length scale for each
feature in each part, are all set by the marginal likelihood.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.doses.rows import DoseRows, dose_features
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, most_relevant
from ccn_tasks.model.learners.ridge import FARTHEST
from ccn_tasks.model.run import Run

MOST_FEATURES = 30
MOST_ROWS = 3000
BATCH = 400  # rows whose marginal likelihood one step follows
STEPS = 100
WAVES = 14  # cosines of the dose, in the profile
LEAST_NOISE = 1e-4


@dataclass(frozen=True)
class DoseProcess(FoldLearner):
    """A Gaussian process learner of dose-response curves, which pools nearby doses and people with similar curves."""

    steps: int = STEPS

    def within(self, run: Run) -> Self:
        return replace(self, steps=min(run.steps or STEPS, STEPS))

    def suits(self, rows: Rows) -> bool:
        return len(rows) <= 10 * MOST_ROWS  # it uses only MOST_ROWS, so on a larger table others do far better

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        assert isinstance(rows, DoseRows)
        columns = most_relevant(relevance, MOST_FEATURES)
        used = slice(MOST_ROWS)
        centre = np.average(rows.y, weights=rows.weight)
        unit = rows.y.std() + 1e-12

        def inputs(x: np.ndarray) -> Tensor:
            return torch.tensor(x[:, columns].clip(-FARTHEST, FARTHEST), dtype=torch.float64)

        x = inputs(rows.x[used])
        t = torch.tensor(dose_features(rows.doses, rows.dose[used]), dtype=torch.float64)
        y = torch.tensor((rows.y[used] - centre) / unit)
        weight = torch.tensor(rows.weight[used])
        kernel = _Kernel(relevance[columns], t, y)
        with torch.enable_grad():
            kernel.maximise_evidence(x, t, y, weight, self.steps, rows.seed)
        dual = torch.cholesky_solve(y[:, None], kernel.root(x, t, weight))
        knots = torch.tensor(dose_features(rows.doses, np.array(rows.doses.knots)), dtype=torch.float64)
        curve, responding = (part * dual for part in kernel.of_doses(t, knots))

        def predict(new: np.ndarray) -> np.ndarray:
            baseline, response = kernel.of_covariates(inputs(new).float(), x.float())
            means = baseline @ dual.float() + curve.sum(0) + response @ responding.float()
            return centre + unit * means.T.numpy()

        return Regression(predict)


class _Kernel:
    def __init__(self, relevance: np.ndarray, t: Tensor, y: Tensor) -> None:
        share = np.sqrt(relevance) + 0.3 * np.sqrt(relevance).mean()
        self.first_rates = torch.tensor(0.5 * np.log(0.3 * share / share.sum()))
        self.rates = self.first_rates.repeat(2, 1)  # the log inverse length scales, of the baseline and the response
        # The log variances of the baseline, the curve, the interaction and the noise.
        self.sizes = torch.tensor([0.3, 0.3, 0.05, 0.2], dtype=torch.float64).log()
        self.dose_rate = torch.zeros((), dtype=torch.float64)
        waves = _waves(t)
        self.profile = 0.7 * torch.linalg.solve(waves.T @ waves + 3 * torch.eye(waves.shape[1]), waves.T @ y)

    def of_covariates(self, x: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Return two kernel matrices over covariates: the baseline's, and the one for response and interaction."""
        baseline, response = (_matern(x * rates, others * rates) for rates in self.rates.exp().to(x.dtype))
        return baseline * self.sizes[0].exp(), response

    def of_doses(self, t: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
        """Return two kernel matrices over doses: the average curve's, and the factor on the response's kernel."""
        near = _matern(t * self.dose_rate.exp(), others * self.dose_rate.exp())
        shared = torch.outer(_waves(t) @ self.profile, _waves(others) @ self.profile)
        return self.sizes[1].exp() * near + shared, self.sizes[2].exp() * near + shared

    def root(self, x: Tensor, t: Tensor, weight: Tensor) -> Tensor:
        """The Cholesky factor of the outcomes' covariance."""
        baseline, response = self.of_covariates(x, x)
        curve, responding = self.of_doses(t, t)
        noise = (self.sizes[3].exp() + LEAST_NOISE) / weight
        return torch.linalg.cholesky(baseline + curve + responding * response + noise.diag())

    def maximise_evidence(self, x: Tensor, t: Tensor, y: Tensor, weight: Tensor, steps: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        free = [each.requires_grad_() for each in (self.rates, self.sizes, self.dose_rate, self.profile)]
        optimiser = torch.optim.Adam(free[:3], lr=0.15, betas=(0.8, 0.9))
        optimiser.add_param_group({"params": [self.profile], "lr": 0.05})
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, steps)
        for _ in range(steps):
            batch = torch.tensor(rng.permutation(len(y))[:BATCH])
            root = self.root(x[batch], t[batch], weight[batch])
            whitened = torch.linalg.solve_triangular(root, y[batch, None], upper=False)
            surprise = 0.5 * whitened.square().sum() + root.diagonal().log().sum()
            # The prior penalises each feature's inverse length scale, so that irrelevant features drop out.
            prior = self.rates.exp().sum() + 0.5 * self.profile.square().sum() + 0.5 * self.dose_rate.square()
            optimiser.zero_grad()
            (surprise + prior * len(batch) / len(y)).backward()
            optimiser.step()
            schedule.step()
        for each in free:
            each.requires_grad_(False)


def _waves(t: Tensor) -> Tensor:
    """Return the profile's basis in the dose: a constant, a line, any flag for a zero dose, and damped cosines."""
    orders = torch.arange(1, WAVES + 1)
    place = t[:, :1] / 3.5 + 0.5
    return torch.hstack([torch.ones_like(place), t / 2, torch.cos(torch.pi * orders * place) / orders**0.5])


def _matern(points: Tensor, others: Tensor) -> Tensor:
    """Return the Matérn 3/2 kernel matrix between two sets of points, with a length scale of one."""
    squares = points.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * points @ others.T
    distance = (3 * squares.clamp(min=1e-12)).sqrt()
    return (1 + distance) * (-distance).exp()
