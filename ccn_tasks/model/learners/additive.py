"""A sparse Bayesian additive model, fitted by mean-field variational backfitting."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.base import FoldLearner, Regression, arm_means, most_relevant, noise_variance
from ccn_tasks.model.learners.ranks import Ranks, takes_many_values

SIZES = np.array([0, 0.03, 0.1, 0.3, 1.0])  # the prior sds that a component may have, in sds of the target
SLAB = np.array([0.4, 0.35, 0.2, 0.05])  # the prior probabilities of the sizes that are not zero
PRIOR_COMPONENTS = 4.0  # the weight of those odds, when the components re-estimate them
WAVES = np.arange(1, 13, dtype=np.float32)
ROUGHNESS = WAVES**-0.8  # near that of Brownian motion, so that a curve can follow a step
SWEEPS = 8
DAMPED_SWEEPS = 4  # without damping, the first of two correlated components would take all that they share
MOST_FEATURES = 300
MOST_CURVES = 40
MOST_CELLS = 30_000_000


@dataclass(frozen=True)
class Additive(FoldLearner):
    """A sparse additive regression: a trend in each number, a curve in its rank, and a random effect per category.

    Each component has a spike-and-slab prior on its size, and is averaged over that. The arms differ only in intercept.
    """

    spike: float = 0.5  # the prior chance that a component is zero
    size: float = 1.0  # a factor on `SIZES`

    def fit(self, rows: Rows, relevance: np.ndarray) -> Regression:
        basis = _Basis(rows, relevance)
        rows = rows.head(MOST_CELLS // basis.width)
        root = np.sqrt(rows.weight)
        intercepts = arm_means(rows, rows.y)
        residual = (rows.y - intercepts[rows.arm]) * root
        components = [_Component(block, rows) for block in basis(rows.x)]
        self._backfit(components, residual.astype(np.float32), root)

        slopes = [component.slopes for component in components]
        intercepts = intercepts - sum(component.means @ component.slopes for component in components)
        explained = np.zeros(rows.x.shape[1])
        for columns, component in zip(basis.columns, components, strict=True):
            share = component.slopes**2 if len(columns) > 1 else np.ones(1)
            explained[columns] += component.explained * share / (share.sum() + 1e-30)

        def predict(x: np.ndarray) -> np.ndarray:
            return sum(block @ own for block, own in zip(basis(x), slopes, strict=True)) + intercepts[:, None]

        return Regression(predict, relevance=explained)

    def _backfit(self, components: list["_Component"], residual: np.ndarray, root: np.ndarray) -> None:
        rows = len(residual)
        variances = (self.size * SIZES[:, None]) ** 2 * np.mean(residual**2)
        prior = np.append(self.spike, (1 - self.spike) * SLAB)
        odds = prior
        noise = noise_variance(residual / root, root**2)
        ordered = sorted(components, key=lambda component: -component.promise(residual, noise))
        squares = np.concatenate([component.squares for component in ordered])
        edges = np.cumsum([0, *(len(component.squares) for component in ordered)])
        for sweep in range(1, SWEEPS + 1):
            pace = min(1.0, sweep / DAMPED_SWEEPS)
            # What does not depend on the residual is computed for all the components at once.
            gains = variances / (noise + variances * squares)  # (sizes, the components' columns)
            occam = np.add.reduceat(np.log1p(variances * squares / noise), edges[:-1], 1)
            log_odds = np.log(odds) - 0.5 * occam.T
            chances = [
                component.update(residual, gains[:, start:stop], own_odds, noise, pace)
                for component, own_odds, (start, stop) in zip(ordered, log_odds, pairwise(edges), strict=True)
            ]
            used = np.sum(np.transpose(chances) * np.add.reduceat(gains * squares, edges[:-1], 1))
            noise = noise_variance(residual / root, root**2) * rows / max(rows - used, rows / 4)
            odds = (np.sum(chances, 0) + PRIOR_COMPONENTS * prior) / (len(chances) + PRIOR_COMPONENTS)


class _Basis:
    """Maps features to one block of basis functions per component. `columns` has the features that each block reads."""

    def __init__(self, rows: Rows, relevance: np.ndarray) -> None:
        read = most_relevant(relevance, MOST_FEATURES)
        numbers = read[takes_many_values(rows.x)[read]]
        numbers = np.setdiff1d(numbers, [at for group in rows.groups for at in group])
        self._curved = numbers[most_relevant(relevance[numbers], MOST_CURVES)]
        self._ranks = Ranks(rows.x[:, self._curved])
        groups = [np.array(group) for group in rows.groups if np.isin(group, read).any()]
        alone = np.setdiff1d(read, np.concatenate([self._curved, *groups]))
        self._plain = [*groups, *alone[:, None]]
        self.columns = [*self._plain, *np.repeat(self._curved, 2)[:, None]]
        self.width = sum(map(len, self._plain)) + len(self._curved) * (2 + len(WAVES))

    def __call__(self, x: np.ndarray) -> list[np.ndarray]:
        x = np.asfortranarray(x)  # so that each column is read in one run
        blocks = [x[:, columns].clip(-5, 5) for columns in self._plain]
        for column, rank in zip(self._curved, self._ranks(x[:, self._curved]).T, strict=True):
            blocks.append(np.column_stack([x[:, column].clip(-3, 3), 12**0.5 * rank]))
            blocks.append((np.cos(WAVES[:, None] * (np.pi * rank)) * ROUGHNESS[:, None]).T)
        return blocks


class _Component:
    """One additive component. Its basis is rotated to weighted orthogonal columns, with a total variance of one."""

    def __init__(self, block: np.ndarray, rows: Rows) -> None:
        self.means = arm_means(rows, block)
        centred = (block - self.means[rows.arm]) * np.sqrt(rows.weight[:, None], dtype=np.float32)
        values, vectors = np.linalg.eigh(centred.T @ centred)
        total = values.sum() / len(rows) + 1e-6
        self._rotation = vectors / total**0.5
        self._columns = self._rotation.T @ centred.T
        self.squares = values.clip(0).astype(np.float64) / total
        self._coefficients = np.zeros(len(values))

    def promise(self, residual: np.ndarray, noise: float) -> float:
        """Return how much more of the residual sum of squares this component would explain than chance would."""
        reach = self._columns @ residual
        return float((reach**2 / (self.squares + 0.01 * len(residual))).sum() - len(reach) * noise)

    def update(
        self, residual: np.ndarray, gain: np.ndarray, log_odds: np.ndarray, noise: float, pace: float
    ) -> np.ndarray:
        """Step towards the posterior mean, updating `residual` in place. Return each prior variance's posterior.

        `gain` is each coefficient's posterior variance over the noise, as (prior variances, columns). `log_odds` are
        those of the prior variances, with their Occam factors.
        """
        reach = self._columns.dot(residual) + self.squares * self._coefficients
        evidence = gain.dot(reach * reach) * (0.5 / noise) + log_odds
        chances = np.exp(evidence - np.logaddexp.reduce(evidence))
        move = pace * (chances.dot(gain) * reach - self._coefficients)
        self._coefficients += move
        residual -= move.astype(np.float32).dot(self._columns)
        return chances

    @property
    def slopes(self) -> np.ndarray:
        return self._rotation @ self._coefficients

    @property
    def explained(self) -> float:
        return float(self.squares @ self._coefficients**2)
