"""Forward and backward selection of products of steps, hinges and lines, as in MARS (Friedman, 1991)."""

from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from ccn_tasks.model.learners.terms import Factor, Product

ORDER = 3  # the most factors in a product
BINS = 24
PRICE = (0.0, 8.0, 13.0, 18.0)  # the gain that a term needs, by its number of factors, in residual variances


class Term(NamedTuple):
    """One regression term: a product of factors, times a row of the design matrix. Row 0 applies to every arm."""

    row: int
    factors: Product

    def of(self, x: np.ndarray, design: np.ndarray) -> np.ndarray:
        return reduce(mul, (factor.of(x) for factor in self.factors), design[self.row])


@dataclass(frozen=True)
class Expansion:
    """Chosen terms and their least-squares coefficients. The first terms are the arms' intercepts."""

    terms: list[Term]
    coefficients: np.ndarray

    def heads(self, x: np.ndarray, count: int) -> np.ndarray:
        """Return, for each of the `count` rows of the design matrix, the sum of its terms at x, as (count, rows)."""
        heads = np.zeros((count, len(x)))
        ones = np.ones((count, len(x)), np.float32)
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            heads[term.row] += coefficient * term.of(x, ones)
        return heads

    def reading(self, columns: np.ndarray) -> "Expansion":
        """Return the same expansion, re-indexed to read the full feature matrix. It was fitted to `columns` only."""

        def moved(factors: Product) -> Product:
            return tuple(factor._replace(column=int(columns[factor.column])) for factor in factors)

        return Expansion([Term(row, moved(factors)) for row, factors in self.terms], self.coefficients)

    @property
    def products(self) -> list[Product]:
        return list(dict.fromkeys(term.factors for term in self.terms if term.factors))


def stepwise(
    x: np.ndarray, design: np.ndarray, target: np.ndarray, weight: np.ndarray, *, robust: bool, most: int
) -> Expansion:
    """Select up to `most` terms that predict `target`, and return their fit. `robust` clips outlying residuals."""
    unit = target.std() + 1e-12
    chosen = _Search(np.asfortranarray(x), design, target / unit, weight).run(robust, most)
    return Expansion(chosen.terms, chosen.coefficients * unit)


class _Search:
    def __init__(self, x: np.ndarray, design: np.ndarray, target: np.ndarray, weight: np.ndarray) -> None:
        from scipy import sparse

        self.x = x
        self.design = design
        self.target = target
        self.root = np.sqrt(weight / weight.mean()).astype(np.float32)
        rows, columns = x.shape
        self.surcharge = 2 * np.log(max(columns / 25, 1))  # on each factor: more columns, more lucky candidates
        self.cuts = []
        self.knots = np.zeros((columns, BINS - 1))
        bins = np.empty((rows, columns), np.int32)
        for j in range(columns):
            values, counts = np.unique(x[:, j], return_counts=True)
            cuts = (values[1:] + values[:-1]) / 2 if len(values) > 1 else values
            at = np.searchsorted(counts.cumsum(), np.arange(1, BINS) * rows / BINS)
            self.cuts.append(cuts)
            self.knots[j] = cuts[np.minimum(at, len(cuts) - 1)]
            bins[:, j] = np.searchsorted(self.knots[j], x[:, j]) + j * BINS
        ones = np.ones(bins.size, np.float32)
        self.bins = sparse.csc_array((ones, bins.ravel(), np.arange(rows + 1) * columns), (columns * BINS, rows))
        sums = np.bincount(bins.ravel(), x.ravel(), columns * BINS)
        centres = (sums / np.maximum(np.bincount(bins.ravel(), minlength=columns * BINS), 1)).reshape(columns, 1, BINS)
        over = centres - self.knots[:, :, None]
        curved = np.array([len(cuts) > 1 for cuts in self.cuts])[:, None, None]
        # Each candidate factor's value in each bin: steps, rising hinges, falling hinges, then the column itself.
        shapes = [over > 0, np.maximum(over, 0) * curved, np.maximum(-over, 0) * curved, centres * curved]
        self.shapes = np.concatenate(shapes, 1).astype(np.float32)
        self.pair_spread = (x**2).T @ x**2 + 10
        self.luck = 1.0
        self.spreads: dict[Term, np.ndarray] = {}
        self.columns: dict[Term, np.ndarray] = {}

    def run(self, robust: bool, most: int) -> Expansion:
        fixed = [Term(row, ()) for row in range(1, len(self.design))] or [Term(0, ())]
        terms = list(fixed)
        target = self.target * self.root
        tried = set()
        limit = len(fixed) + min(most, len(target) // 10)
        for _ in range(30):
            basis = self.matrix(terms)
            inverse = np.linalg.inv(basis @ basis.T + 1e-6 * np.eye(len(terms)))
            fit = (inverse @ (basis @ target)) @ basis
            if robust:
                raw = self.target * self.root - fit
                reach = 4.5 * np.median(np.abs(raw)) + 1e-9
                target = fit + np.clip(raw, -reach, reach)
            residual = target - (inverse @ (basis @ target)) @ basis
            # Chance gains are larger where heavily weighted rows have the large residuals, so raise the penalty.
            self.luck = max(1.0, float(np.sum((self.root * residual) ** 2) / (residual @ residual + 1e-12)))
            added = self.forward(self.shortlist(terms, residual), basis, inverse, residual)[: limit - len(terms)]
            terms = self.backward(terms + added, len(fixed), target)
            if frozenset(terms) in tried or not added:
                break
            tried.add(frozenset(terms))
            self.columns = {term: self.columns[term] for term in terms}
        basis = self.matrix(terms)
        return Expansion(terms, np.linalg.solve(basis @ basis.T + 1e-6 * np.eye(len(terms)), basis @ target))

    def matrix(self, terms: list[Term], dtype: type = np.float64) -> np.ndarray:
        for term in terms:
            if term not in self.columns:
                self.columns[term] = term.of(self.x, self.design) * self.root
        return np.array([self.columns[term] for term in terms], dtype=dtype)

    def shortlist(self, terms: list[Term], residual: np.ndarray) -> list[Term]:
        """Return the most promising candidate terms that extend the current ones, scored roughly from histograms."""
        relatives = [Term(row, ()) for row in range(len(self.design))]
        for row, factors in terms:
            relatives += [Term(row, factors[:i] + factors[i + 1 :]) for i in range(len(factors))]
            relatives.append(Term(row, factors))
        parents = [term for term in dict.fromkeys(relatives) if len(term.factors) < ORDER]
        values = self.matrix(parents, np.float32)
        squares = values * values
        columns = len(self.shapes)

        def totals(shapes: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return shapes @ (self.bins @ np.ascontiguousarray(weights.T)).reshape(columns, BINS, -1)

        mass = squares.sum(1) + 1e-9
        if new := [index for index, parent in enumerate(parents) if parent not in self.spreads]:
            first = totals(self.shapes, squares[new])
            second = totals(self.shapes**2, squares[new])
            spread = np.maximum(second - first**2 / mass[new], 0) + 1e-3 * second + 3 * mass[new] / len(residual)
            self.spreads |= {parents[index]: spread[..., at] for at, index in enumerate(new)}
        self.spreads = {parent: self.spreads[parent] for parent in parents}
        products = values * residual.astype(np.float32)
        products -= squares * (products.sum(1) / mass)[:, None]
        scores = totals(self.shapes, products) ** 2 / np.stack(list(self.spreads.values()), -1)
        best = scores.argmax(1)
        score = scores.max(1) / np.array([PRICE[len(parent.factors) + 1] for parent in parents])
        picks = np.argsort(-score, axis=None, kind="stable")[:24]

        listed = []
        for j, at in zip(*np.unravel_index(picks, score.shape), strict=True):
            row, factors = parents[at]
            kind, knot = divmod(best[j, at], BINS - 1)
            step = self.sharpen(int(j), self.knots[j, scores[j, : BINS - 1, at].argmax()], products[at], squares[at])
            options = [Factor.step(int(j), step, 1), Factor.step(int(j), step, -1)]
            if len(self.cuts[j]) > 1:
                options.append(Factor.line(int(j)))
                if kind in (1, 2):
                    options.append(Factor.hinge(int(j), float(self.knots[j, knot]), 1 if kind == 1 else -1))
            listed += [Term(row, tuple(sorted((*factors, option)))) for option in options]
        listed += self.pairs(residual)
        rows = range(len(self.design))
        listed += [Term(row, term.factors) for term in terms + listed[:12] if term.factors for row in rows][:300]
        return [term for term in dict.fromkeys(listed + relatives) if term not in terms and term.factors]

    def pairs(self, residual: np.ndarray) -> list[Term]:
        """Return the three products of two columns that best fit the residual, even if neither column does alone."""
        x = self.x
        scores = np.triu(((x.T * (self.root * residual).astype(np.float32)) @ x) ** 2 / self.pair_spread)
        best = zip(
            *np.unravel_index(np.argpartition(-scores, min(3, scores.size - 1), None)[:3], scores.shape), strict=True
        )
        return [Term(0, (Factor.line(int(i)), Factor.line(int(j)))) for i, j in best]

    def sharpen(self, column: int, knot: float, products: np.ndarray, squares: np.ndarray) -> float:
        """Return the best threshold for a step in this column near `knot`, from all cuts between distinct values."""
        cuts = self.cuts[column]
        if len(cuts) == 1:
            return float(knot)
        at = np.searchsorted(cuts, self.x[:, column])
        left, mass = (np.bincount(at, values, len(cuts) + 1).cumsum()[:-1] for values in (products, squares))
        total = squares.sum() + 1e-9
        score = left**2 / (np.abs(mass * (total - mass)) / total + 3 * total / len(at))
        centre = np.searchsorted(cuts, knot)
        reach = len(cuts) // 10 + 2
        start = max(centre - reach, 0)
        return float(cuts[start + score[start : centre + reach].argmax()])

    def forward(self, options: list[Term], basis: np.ndarray, inverse: np.ndarray, residual: np.ndarray) -> list[Term]:
        """Choose up to six of the options greedily, while the exact gain exceeds the penalty, and return them."""
        columns = self.matrix(options)
        overlap = columns @ basis.T
        gram = columns @ columns.T
        floor = 1e-4 * gram.diagonal() + 1e-6
        gram -= overlap @ inverse @ overlap.T
        reach = columns @ residual
        left = residual @ residual
        added = []
        price = np.array([self.price(term) for term in options])
        for _ in range(6):
            gain = reach**2 / (np.abs(gram.diagonal()) + floor)
            surplus = gain - price * max(left - gain.max(), 1e-4 * len(residual)) / (len(residual) - len(basis))
            best = surplus.argmax()
            if surplus[best] <= 0:
                break
            added.append(options[best])
            pivot = gram[best] / gram[best, best]
            reach = reach - pivot * reach[best]
            left -= gain[best]
            gram = gram - np.outer(pivot, gram[best])
        return added

    def backward(self, terms: list[Term], fixed: int, target: np.ndarray) -> list[Term]:
        """Return the terms left after dropping those whose gain is below their penalty. The first `fixed` are kept."""
        basis = self.matrix(terms)
        gram = basis @ basis.T + 1e-6 * np.eye(len(terms))
        reach = basis @ target
        kept = list(range(len(terms)))
        while len(kept) > fixed:
            inverse = np.linalg.inv(gram[np.ix_(kept, kept)])
            slopes = inverse @ reach[kept]
            variance = max(target @ target - slopes @ reach[kept], 1e-4 * len(target)) / (len(target) - len(kept))
            surplus = slopes**2 / inverse.diagonal() / variance - [0.8 * self.price(terms[index]) for index in kept]
            if surplus[fixed:].min() > 0:
                break
            del kept[fixed + surplus[fixed:].argmin()]
        return [terms[index] for index in kept]

    def price(self, term: Term) -> float:
        knots = sum(factor.low == 0 and len(self.cuts[factor.column]) > 1 for factor in term.factors)
        extras = 3.0 * (term.row > 0) + 3.0 * knots + self.surcharge * len(term.factors)
        return self.luck * (PRICE[len(term.factors)] + extras)
