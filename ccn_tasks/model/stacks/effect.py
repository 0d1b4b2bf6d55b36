"""The effect of one arm against another: a stack that is weighted by the held-out R-loss (Nie and Wager, 2021).

    R-loss = sum of weight * (residual - (treated - e) * effect(x)) ** 2

The residual is the outcome less its mean over both arms. So the loss sees the effect and nothing else, and an error in
the outcome's model cannot pass for an effect unless e errs with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.learners.additive import Additive
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.learners.kernel import Kernel
from ccn_tasks.model.learners.mars import Mars
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners, Stack, convex_weights, winsorised

LEEWAY = 0.6  # standard errors by which an efficient average may differ from the plain, unbiased one

EFFECT_LEARNERS: Learners = {
    CONSTANT: Constant(),
    "additive": Additive(spike=0.8, size=0.5),
    "kernel": Kernel(centres=150, length=1.3, power=0.7, even=0.03),
    "mars": Mars(),
}
CONSTANT_ODDS = 8.0  # higher than in other stacks, since this one has more candidates
FIRST_LOOK = (CONSTANT, "additive", "mars")  # the quick learners that can find a small group


@dataclass(frozen=True)
class Effect:
    """The stacked R-learner for one arm's effect: learners fitted by the R-loss, and contrasts of outcome learners.

    A contrast is the difference between two arms' means in one of the outcome's learners. `borrowed` holds their
    weights. Effects are in units of each row's `scale`, which the caller knows.
    """

    stack: Stack  # its weights leave room for `borrowed`
    borrowed: Mapping[str, float]
    offset: float

    @classmethod
    def fit(
        cls,
        rows: Rows,
        exposure: np.ndarray,
        contrasts: Mapping[str, np.ndarray],
        relevance: Sequence[np.ndarray],
        learners: Learners = EFFECT_LEARNERS,
        odds: Mapping[str, float] | None = None,
    ) -> "Effect":
        """Fit the learners by the R-loss, and weight them together with the `contrasts`, which are held-out effects.

        `rows.y` is the outcome's residual, and `exposure` is (treated - e) * scale. `odds` are the contrasts' prior
        weights, relative to 1 for a learner of the R-loss.
        """
        weight = rows.weight * exposure**2
        pseudo = rows.with_target(rows.y / exposure, weight / weight.mean())
        stack = Stack.fit(learners, pseudo, relevance)
        own = {name: fit.held_out[0] for name, fit in stack.fits.items()}
        candidates = own | {f"outcome's {name}": each for name, each in contrasts.items()}
        # All get the same average, so that they are judged on how the effect varies.
        offsets = {name: np.average(pseudo.y - each, weights=weight) for name, each in candidates.items()}
        levelled = {name: each + offsets[name] for name, each in candidates.items()}
        prior = {CONSTANT: CONSTANT_ODDS} | {f"outcome's {name}": each for name, each in (odds or {}).items()}
        weights = convex_weights(levelled, pseudo.y, weight, prior)
        return cls(
            replace(stack, weights={name: share for name, share in weights.items() if name in own}),
            {name.removeprefix("outcome's "): share for name, share in weights.items() if name not in own},
            float(sum(share * offsets[name] for name, share in weights.items())),
        )

    @property
    def weights(self) -> dict[str, float]:
        """The stack's weights by name, for both the learners of the R-loss and the outcome learners' contrasts."""
        return {**self.stack.weights, **{f"outcome's {name}": share for name, share in self.borrowed.items()}}

    def predict(self, fold: int, x: np.ndarray, contrasts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Predict effects by the member fitted without this fold. `contrasts` are that member's `borrowed` effects."""
        return self._with_borrowed(self.stack.predict(fold, x)[0] if self.stack.weights else 0.0, contrasts)

    def held_out(self, contrasts: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the training rows' out-of-fold effects, given the outcome learners' held-out `contrasts`."""
        return self._with_borrowed(self.stack.held_out[0] if self.stack.weights else 0.0, contrasts)

    def _with_borrowed(self, own: np.ndarray | float, contrasts: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.asarray(own + self.offset + sum(share * contrasts[name] for name, share in self.borrowed.items()))


def without_outliers(
    rows: Rows,
    sd: np.ndarray,
    exposure: np.ndarray,
    contrasts: Mapping[str, np.ndarray],
    relevance: Sequence[np.ndarray],
) -> Rows:
    """Return the rows with y winsorised around a quick fit of the effect, so that a large true effect is kept."""
    quick = {name: learner for name, learner in EFFECT_LEARNERS.items() if name in FIRST_LOOK}
    explained = exposure * Effect.fit(rows, exposure, contrasts, relevance, quick).held_out(contrasts)
    return replace(rows, y=explained + sd * winsorised((rows.y - explained) / sd))


def limited_translation(residual: np.ndarray, instrument: np.ndarray, slope: np.ndarray, weight: np.ndarray) -> float:
    """Return the least shift that brings sum(weight * instrument * residual) within `LEEWAY` standard errors of zero.

    A shift of one takes `slope` off the residual. This is the compromise of Efron and Morris (1971): a fit that weights
    rows by their precision and clips outliers is usually more accurate, but a real heavy tail must not be lost from a
    mean.
    """
    scores = weight * instrument * residual
    excess = max(abs(scores.sum()) - LEEWAY * np.linalg.norm(scores), 0.0)
    return float(np.sign(scores.sum()) * excess / ((weight * instrument) @ slope))
