"""FCCN's phi_A and e: the chance of each arm, fitted by the Assign-loss alone.

phi_A is the features, and steps, hinges and products of them that copy the logits of boosted trees. e is a multinomial
logit on phi_A. Held-out rows choose its ridge, and whether the terms are worth having.
"""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY, A, InferenceOps
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.terms import Terms

MOST_CELLS, MOST_ROWS, TAUGHT_ROWS = 4_000_000, 50_000, 5000
THIN = 0.05  # an arm is out of reach for a row whose chance of it is below this part of the arm's overall share
IDLE = 0.003  # a prior sd of the slopes that all but removes them
ROWS_PER_TERM, MOST_TERMS = 120, 40
TERM_PRICE = 0.5  # nats: the trees that chose the terms saw every fold, so held-out rows flatter them
EVIDENCE = 2.0  # nats by which a fit must beat the arms' plain shares


@dataclass(frozen=True)
class Propensity:
    phi_a: Terms
    slopes: np.ndarray  # (arms, features + terms)
    intercepts: np.ndarray
    shares: np.ndarray

    def logits(self, xp: InferenceOps[A], x: A) -> A:
        """(arms, rows), for features of shape (features, rows)."""
        return xp.affine(self.slopes, self.phi_a(xp, x), self.intercepts[:, None])

    def e(self, xp: InferenceOps[A], x: A) -> A:
        logits = self.logits(xp, x)
        odds = xp.exp(xp.maximum(logits - xp.max(logits, 0)[None], -40.0))
        return odds / xp.sum(odds, 0)[None]

    def overlaps(self, xp: InferenceOps[A], e: A) -> A:
        return e >= THIN * self.shares[:, None]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """(rows, arms), for features of shape (rows, features)."""
        return np.concatenate([self.e(NUMPY, part.T).T for part in np.array_split(x, 1 + len(x) // 20_000)])

    @property
    def varies(self) -> bool:
        return bool(self.slopes.any())


class _Choice(NamedTuple):
    loss: float  # held-out nats
    prior_sd: float


def fit_propensity(rows: Rows) -> Propensity:
    shares = rows.shares
    rows = rows.head(int(np.clip(MOST_CELLS // rows.x.shape[1], TAUGHT_ROWS, MOST_ROWS)))
    plain = _Logit(rows, Terms.of([]))
    blind = plain.assign_loss(np.broadcast_to(shares, (len(rows), rows.arms))) - EVIDENCE
    best, choice = plain, plain.tuned((IDLE, 0.05, 0.15, 0.5, 2.0))
    if len(terms := _taught_terms(plain, bar=min(blind, choice.loss + 0.02 * plain.weight.sum()))):
        curved = _Logit(rows, terms)
        rival = curved.tuned((IDLE, 0.05, 0.2, 1.0), price=TERM_PRICE * len(terms))
        if rival.loss < choice.loss:
            best, choice = curved, rival
    if choice.loss > blind:
        return Propensity(plain.phi_a, np.zeros((rows.arms, rows.x.shape[1])), np.log(shares), shares)
    return Propensity(best.phi_a, *best.fit(np.ones(len(rows), bool), choice.prior_sd), shares)


def _taught_terms(plain: "_Logit", bar: float) -> Terms:
    """The terms that follow the trees' held-out logits, if the trees' loss is under the bar."""
    from scipy.special import softmax

    from ccn_tasks.regression.search import search
    from ccn_tasks.regression.trees import boost

    rows = plain.rows
    kind = {"objective": "binary"} if rows.arms == 2 else {"objective": "multiclass", "num_class": rows.arms}
    if len(rows) < 2 * ROWS_PER_TERM:
        return plain.phi_a
    scores = boost(rows, rows.x, rows.arm, num_leaves=6, **kind).scores
    logits = np.hstack([0 * scores, scores]) if rows.arms == 2 else scores
    if plain.assign_loss(softmax(logits, 1)) > bar:
        return plain.phi_a
    logits = (logits - logits.mean(1, keepdims=True))[:TAUGHT_ROWS, int(rows.arms == 2) :]
    few = rows[:TAUGHT_ROWS]
    most = max(1, min(MOST_TERMS, len(rows) // ROWS_PER_TERM) // logits.shape[1])
    found = [search(few.x, few.design[:1], logit, few.weight, robust=False, most=most) for logit in logits.T]
    return Terms.of(sorted({factors for each in found for factors in each.products}, key=lambda f: (len(f), f)))


class _Logit:
    def __init__(self, rows: Rows, phi_a: Terms) -> None:
        self.rows = rows
        self.phi_a = phi_a
        self.weight = rows.weight * rows.weight.sum() / (rows.weight @ rows.weight)  # these sum to the effective rows
        self.inputs = phi_a(NUMPY, rows.x.T).T.astype(np.float64)

    def assign_loss(self, e: np.ndarray, among: np.ndarray | slice = slice(None)) -> float:
        """The cross-entropy of the arms, in nats, for propensities of shape (rows, arms)."""
        return float(-self.weight[among] @ np.log(e[np.arange(len(e)), self.rows.arm[among]] + 1e-6))

    def fit(self, seen: np.ndarray, prior_sd: float) -> tuple[np.ndarray, np.ndarray]:
        """The slopes and the intercepts. A term's prior sd is one, since it has been chosen already."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression

        inputs, features = self.inputs[seen], self.rows.x.shape[1]
        centre = inputs.mean(0)
        scale = np.append(np.full(features, prior_sd), 1 / (inputs[:, features:].std(0) + 0.05))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # with separable arms, close is enough
            solver = "newton-cholesky" if inputs.shape[1] * self.rows.arms <= 400 else "lbfgs"
            model = LogisticRegression(solver=solver, max_iter=200)
            model.fit((inputs - centre) * scale, self.rows.arm[seen], self.weight[seen])
        slopes, intercepts = model.coef_ * scale, model.intercept_
        if self.rows.arms == 2:
            slopes, intercepts = np.vstack([-slopes, slopes]) / 2, np.append(-intercepts, intercepts) / 2
        return slopes, intercepts - slopes @ centre

    def tuned(self, prior_sds: tuple[float, ...], price: float = 0.0) -> _Choice:
        """The best of ever weaker ridges, which are tried until one does clearly worse."""
        tried: list[_Choice] = []
        for prior_sd in prior_sds:
            tried.append(_Choice(self._held_out_loss(prior_sd) + price, prior_sd))
            if tried[-1].loss > min(tried).loss + 0.5:
                break
        return min(tried)

    def _held_out_loss(self, prior_sd: float) -> float:
        from scipy.special import softmax

        rows = self.rows
        e = np.tile(rows.shares, (len(rows), 1))
        for held in (rows.fold == fold for fold in np.unique(rows.fold)):
            if len(np.unique(rows.arm[~held])) == rows.arms:
                slopes, intercepts = self.fit(~held, prior_sd)
                e[held] = softmax(self.inputs[held] @ slopes.T + intercepts, 1)
        return self.assign_loss(e)
