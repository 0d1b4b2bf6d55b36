"""The propensity model that judges overlap. It is fitted apart from FCCN's e, and shares nothing with it."""

import warnings
from dataclasses import dataclass

import numpy as np

from ccn_tasks.arrays import NUMPY, Array, Ops
from ccn_tasks.regression import terms
from ccn_tasks.regression.rows import Rows

MOST_CELLS = 4_000_000
THIN = 0.05  # an arm is out of reach for a row whose chance of it is below this part of the arm's overall share


@dataclass(frozen=True)
class Propensity:
    """A multinomial logit on the features and on terms of them."""

    factors: np.ndarray  # as `terms.pack` gives them, for one member
    slopes: np.ndarray  # (arms, features + terms)
    intercepts: np.ndarray
    shares: np.ndarray

    def chances(self, xp: Ops, x: Array) -> Array:
        """(arms, rows), for features of shape (features, rows)."""
        if self.factors.shape[-1]:
            x = xp.concatenate([x, terms.evaluate(xp, self.factors[:, :, 0], x)])
        logits = xp.constant(self.slopes, x) @ x + self.intercepts[:, None]
        odds = xp.exp(xp.maximum(logits - xp.max(logits, 0)[None], -40.0))
        return odds / xp.sum(odds, 0)[None]

    def overlaps(self, xp: Ops, chances: Array) -> Array:
        return xp.sum(xp.single(chances < THIN * self.shares[:, None]), 0) < 0.5

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(rows, arms), for features of shape (rows, features)."""
        return np.concatenate([self.chances(NUMPY, part.T).T for part in np.array_split(x, 1 + len(x) // 20_000)])


def fit_propensity(rows: Rows) -> Propensity:
    """The rows must be in random order. The strength of the ridge is chosen on held-out folds."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    shares = np.bincount(rows.arm, rows.weight) / rows.weight.sum()
    rows = rows.head(max(5000, MOST_CELLS // rows.x.shape[1]))
    products: list[tuple[terms.Factor, ...]] = []
    for arm in range(rows.arms == 2, rows.arms):
        flag = (rows.arm == arm) / np.sqrt(shares[arm] * (1 - shares[arm]))
        found = terms.search(rows.x, np.ones((1, len(rows)), np.float32), flag, rows.weight, robust=False)
        products += found.products[: 60 // (rows.arms - 1)]
    factors = terms.pack([list(dict.fromkeys(products))])
    extra = terms.evaluate(NUMPY, factors[:, :, 0], rows.x.T).T
    centre, spread = extra.mean(0), extra.std(0) + 1e-6

    def fit(chosen: np.ndarray, prior_sd: float, term_sd: float) -> Propensity:
        scale = np.concatenate([np.full(rows.x.shape[1], prior_sd), term_sd / spread])
        shift = np.concatenate([np.zeros(rows.x.shape[1]), centre])
        features = (np.hstack([rows.x[chosen], extra[chosen]]) - shift) * scale
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # with separable arms, close is enough
            model = LogisticRegression(max_iter=200).fit(features, rows.arm[chosen], rows.weight[chosen])
        slopes, intercepts = model.coef_ * scale, model.intercept_
        if rows.arms == 2:
            slopes, intercepts = np.vstack([0 * slopes, slopes]), np.append(0.0, intercepts)
        return Propensity(factors, slopes, intercepts - slopes @ shift, shares)

    def held_out_loss(sizes: tuple[float, float]) -> float:
        total = 0.0
        for fold in range(rows.folds if len(rows) < 10_000 else 1):
            held = rows.fold == fold
            if len(np.unique(rows.arm[~held])) == rows.arms:
                chance = fit(~held, *sizes).predict(rows.x[held])[np.arange(held.sum()), rows.arm[held]]
                total -= rows.weight[held] @ np.log(chance + 1e-6)
        return total

    def eased(sizes: tuple[float, ...], term_sd: float, price: float) -> dict[tuple[float, float], float]:
        """The losses of ever weaker ridges, until one does clearly worse."""
        found: dict[tuple[float, float], float] = {}
        for size in sizes:
            found[size, term_sd] = held_out_loss((size, term_sd)) + price
            if found[size, term_sd] > min(found.values()) + 0.5:
                break
        return found

    # The terms were chosen on all folds, so held-out rows flatter them. They count only if they beat their price.
    plain = eased((0.003, 0.05, 0.15, 0.5), 1e-9, 0.0)
    price = 0.4 * terms.PRICE[1] * len(products) * (1 if len(rows) < 10_000 else 1 / rows.folds)
    losses = plain | (eased((0.003, 0.05, 0.2), 1.0, price) if products else {})
    best = min(losses, key=losses.__getitem__)
    if best in plain:
        factors, extra, centre, spread = factors[..., :0], extra[:, :0], centre[:0], spread[:0]
    return fit(np.ones(len(rows), bool), *best)
