"""Quick fits of the location alone. They say which recipes are worth training, and give some their start."""

from functools import cached_property

import numpy as np
import torch

from ccn_tasks.model.batches import batches, every_row
from ccn_tasks.model.network import Network
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression import evidence, terms
from ccn_tasks.regression.rows import Rows

CATCHING_UP = 0.2  # a pilot that trails by more than this share, with every fold still to come, is given up


def latent_target(rows: Rows, support: Support) -> np.ndarray:
    """What the pilots try to explain."""
    if not support.atoms:
        return support.latent(np, np.maximum(rows.y, support.step / 2) if support.log and support.step else rows.y)
    _, position, counts = np.unique(rows.y, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[position]
    return (ranks - ranks.mean()) / (ranks.std() + 1e-9)


class Pilots:
    """Each has one fit for each fold, made without that fold. All errors are on held-out rows."""

    def __init__(self, rows: Rows, target: np.ndarray, first: Network) -> None:
        self.rows, self.target, self.first = rows, target, first
        self.seen = [rows.fold != fold for fold in range(rows.folds)]
        self.expansions = [
            terms.search(
                rows.x[own], rows.design[:, own], target[own], rows.weight[own], robust=not first.support.atoms
            )
            for own in self.seen
        ]

    def error(self, guess: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
        return float(np.average(np.abs(self.target - guess)[among], weights=self.rows.weight[among])) ** 2

    def error_of(self, fits: list[terms.Expansion] | list[evidence.Posterior]) -> float:
        return self.error(self._held_out([fit.predict(self.rows.x, self.rows.design) for fit in fits]))

    def first_error(self) -> float:
        return self.error(self._held_out(self._first_fit[0]))

    def smooth_fits(self, *, seed: int, steps: int, screened: bool) -> list[evidence.Posterior]:
        """If `screened`, none at all unless they beat the first network."""
        fits, (location, spread) = [], self._first_fit
        guess, rival = np.zeros(len(self.rows)), self._held_out(location)
        for fold, (own, expansion) in enumerate(zip(self.seen, self.expansions, strict=True)):
            rows, target = self.rows[own], self.target[own]
            relevance = expansion.relevance(rows.x, rows.design) + 1e-3 * np.abs(target @ rows.x) / len(rows)
            fits.append(evidence.fit(rows, target, spread[fold, own], relevance, seed=seed + fold, steps=steps))
            guess[~own], done = fits[-1].predict(self.rows.x[~own], self.rows.design[:, ~own]), self.rows.fold <= fold
            allowed = 1 + CATCHING_UP * (1 - done.mean()) ** 2
            if screened and done.any() and self.error(guess, done) > allowed * self.error(rival, done):
                return []
        return fits

    def ridge_error(self) -> float:
        """The least held-out error of a ridge regression whose slopes differ somewhat by arm."""
        rows, target = self.rows, self.target
        x, design = rows.x.astype(np.float64), rows.design.astype(np.float64)
        scales = np.array([1.0] + [0.5] * rows.arms)[:, None]
        if len(design) * x.shape[1] < len(x):
            features = ((design * scales)[:, None] * x.T).reshape(-1, len(x)).T
        else:
            values, vectors = np.linalg.eigh((x @ x.T) * ((design * scales).T @ (design * scales)))
            features = vectors * np.sqrt(np.maximum(values, 0))
        features = np.hstack([features, 30 * design.T])
        gram, guesses = features.T @ features, np.empty((4, len(x)))
        for fold in range(rows.folds):
            held = rows.fold == fold
            own, reach = gram - features[held].T @ features[held], features[~held].T @ target[~held]
            for at, ridge in enumerate((3, 30, 200, 1500)):
                guesses[at, held] = features[held] @ np.linalg.solve(own + ridge * np.eye(len(own)), reach)
        return min(self.error(guess) for guess in guesses)

    @cached_property
    def _first_fit(self) -> tuple[np.ndarray, np.ndarray]:
        """The first network's location and spread, as (members, rows). The outcome must have no atoms."""
        with torch.no_grad():
            chance, location, scale = every_row(self.first, batches(self.first, self.rows))
        return (chance * location).sum(1).numpy(), (chance * scale.log()).sum(1).exp().numpy()

    def _held_out(self, by_member: np.ndarray | list[np.ndarray]) -> np.ndarray:
        return np.asarray(by_member)[self.rows.fold, np.arange(len(self.rows))]
