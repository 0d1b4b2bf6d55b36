"""Quick fits of the location alone. They say which recipes are worth training, and give some their start."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ccn_tasks.regression import evidence
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.search import search
from ccn_tasks.regression.terms import Expansion
from ccn_tasks.regression.threads import side_by_side
from ccn_tasks.regression.trees import Boosted, boost

CATCHING_UP = 0.2  # a pilot that trails by more than this share, with every fold still to come, is given up
RIDGES = (3, 30, 200, 1500)


class Pilots:
    """Each has one fit for each fold, made without that fold. Every guess is of a row that its fit never saw.

    With `located`, the target is the outcome on the latent scale, and a fit can start a network's location. Without,
    it is the outcome's rank. `spread` guesses each row's noise. Terms read only the first `searched` features.
    """

    def __init__(
        self,
        rows: Rows,
        target: np.ndarray,
        *,
        located: bool,
        spread: np.ndarray | None = None,
        searched: int | None = None,
    ) -> None:
        self.rows = rows
        self.target = target
        self.located = located
        self._columns = slice(searched)
        # Ranks only show the structure, and do so best unweighted where weights undo a sampling of outcomes.
        self._weight = rows.weight if located else np.ones(len(rows))
        self._precision = self._weight if spread is None else self._weight / spread**2
        self._searched: dict[int, Expansion] = {}

    def error(self, guess: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
        """The square of the mean absolute error, which a few wild outcomes cannot decide."""
        return float(np.average(np.abs(self.target - guess)[among], weights=self._weight[among])) ** 2

    def guess(self, fits: Sequence[Expansion | evidence.Posterior]) -> np.ndarray:
        """From one fit for each fold, or for the first few. The other folds get zeros."""
        found = np.zeros(len(self.rows))
        for fold, fit in enumerate(fits):
            held = self.rows[self.rows.fold == fold]
            found[self.rows.fold == fold] = fit.predict(held.x, held.design)
        return found

    def expansion(self, fold: int) -> Expansion:
        if fold not in self._searched:
            seen = self.rows.fold != fold
            rows, precision = self.rows[seen], self._precision[seen]
            self._searched[fold] = search(
                rows.x[:, self._columns], rows.design, self.target[seen], precision, robust=self.located
            )
        return self._searched[fold]

    @cached_property
    def expansions(self) -> list[Expansion]:
        return side_by_side([partial(self.expansion, fold) for fold in range(self.rows.folds)])

    def smooth_fit(self, fold: int, spread: np.ndarray, *, seed: int, steps: int) -> evidence.Posterior:
        """`spread` is each row's noise, as a member that lacks this fold sees it."""
        seen = self.rows.fold != fold
        rows, target = self.rows[seen], self.target[seen]
        relevance = self.expansion(fold).relevance(rows.x, rows.design) + 1e-3 * np.abs(target @ rows.x) / len(rows)
        return evidence.fit(rows, target, spread[seen], relevance, seed=seed + fold, steps=steps)

    def outdone(self, rival: np.ndarray, margin: float, *, seed: int, steps: int) -> bool:
        """Whether on the first fold the rival's error is under this share of the terms', and of a smooth fit's.

        Its squared error, which a wild guess would decide, must be lower too.
        """
        first = self.rows.fold == 0

        def loses(fit: Expansion | evidence.Posterior) -> bool:
            guess = self.guess([fit])
            ours, theirs = (np.mean((self.target - each)[first] ** 2) for each in (guess, rival))
            return bool(self.error(rival, first) < margin * self.error(guess, first) and theirs < ours)

        return loses(self.expansion(0)) and loses(self.smooth_fit(0, np.ones(len(first)), seed=seed, steps=steps))

    def smooth_fits(
        self, spreads: np.ndarray, rival: np.ndarray, near: float, *, seed: int, steps: int
    ) -> list[evidence.Posterior]:
        """None at all, unless their error is under `near` times the rival's. `spreads` is (members, rows)."""
        fits: list[evidence.Posterior] = []
        for folds in (range(1), range(1, self.rows.folds)):
            fits += side_by_side([partial(self.smooth_fit, k, spreads[k], seed=seed, steps=steps) for k in folds])
            done = self.rows.fold < len(fits)
            allowed = near + CATCHING_UP * (1 - done.mean()) ** 2
            if done.any() and self.error(self.guess(fits), done) > allowed * self.error(rival, done):
                return []
        return fits

    @cached_property
    def trees(self) -> Boosted:
        """Its relevance covers the features, and then the arm."""
        rows = replace(self.rows, weight=self._weight)
        small = {"num_leaves": 8, "min_data_in_leaf": 5}
        return boost(rows, np.hstack([rows.x, rows.arm[:, None]]), self.target, objective="l2", **small)

    def ridge_error(self) -> float:
        """The least error of a ridge regression whose slopes differ somewhat by arm."""
        rows, target = self.rows, self.target
        x, design = rows.x.astype(np.float64), rows.design.astype(np.float64)
        scaled = design * np.array([1.0] + [0.5] * rows.arms)[:, None]
        if len(design) * x.shape[1] < len(x):
            features = (scaled[:, None] * x.T).reshape(-1, len(x)).T
        else:
            values, vectors = np.linalg.eigh((x @ x.T) * (scaled.T @ scaled))
            features = vectors * np.sqrt(np.maximum(values, 0))
        features = np.hstack([features, 30 * design.T])
        gram, guesses = features.T @ features, np.empty((len(RIDGES), len(x)))
        for fold in range(rows.folds):
            held = rows.fold == fold
            own, reach = gram - features[held].T @ features[held], features[~held].T @ target[~held]
            for at, ridge in enumerate(RIDGES):
                guesses[at, held] = features[held] @ np.linalg.solve(own + ridge * np.eye(len(own)), reach)
        return min(self.error(guess) for guess in guesses)
