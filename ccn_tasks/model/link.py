"""The scale on which means are regressed, and the link function that keeps them within the outcome's range."""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.arrays import NUMPY, A, Ops
from ccn_tasks.outcome.support import Support


@dataclass(frozen=True)
class Link:
    """The scaling of the outcome that the learners regress, and the link function for its mean.

    The learners see (y - origin) / unit, whose means lie between `least` and `most`. The link is the logit for an
    outcome of a few values, the log for one on a log scale, and else the identity. A censored time has no observable
    mean, so its learners regress the latent log time, under the identity.
    """

    kind: str
    origin: float
    unit: float
    least: float
    most: float

    @classmethod
    def of_times(cls, support: Support, y: np.ndarray) -> "Link":
        latent = support.latent(NUMPY, y[y > 0])
        return cls("latent", support.centre, support.scale, float(latent.min()) - 1, float(latent.max()) + 1)

    @classmethod
    def of(cls, support: Support, y: np.ndarray) -> "Link":
        if not support.body:
            share = float(np.mean(y - y.min()) / np.ptp(y))
            return cls("logit", float(y.min()), float(np.ptp(y)), 0.005 * share, 1 - 0.005 * (1 - share))
        if support.log:
            unit = float(y.mean())
            small = float(np.quantile(y, 0.01)) / unit or 0.2
            return cls("log", 0.0, unit, 0.1 * small, 2 * float(y.max()) / unit)
        low = y.min() - np.ptp(y) if support.low is None else support.low
        high = y.max() + np.ptp(y) if support.high is None else support.high
        least, most = (float(support.latent(NUMPY, end)) for end in (low, high))
        return cls("identity", support.centre, support.scale, least, most)

    def target(self, y: np.ndarray) -> np.ndarray:
        """Return the scaled outcome that the learners regress, rounded to float32 so that units change no bit of it."""
        y = np.log(np.maximum(y, y[y > 0].min() / 2)) if self.kind == "latent" else y
        return ((y - self.origin) / self.unit).astype(np.float32).astype(np.float64)

    def within(self, xp: Ops[A], mean: A) -> A:
        return xp.clip(mean, self.least, self.most)

    def __call__(self, xp: Ops[A], mean: A) -> A:
        if self.kind == "logit":
            return xp.log((mean + 1e-7) / (1.0000001 - mean))
        return xp.log(mean + 1e-30) if self.kind == "log" else mean

    def inverse(self, xp: Ops[A], linked: A) -> A:
        if self.kind == "log":
            return self.within(xp, xp.exp(xp.minimum(linked, 60.0)))
        return self.within(xp, xp.sigmoid(linked) if self.kind == "logit" else linked)

    def slope(self, mean: A) -> A:
        """Return the derivative of the mean with respect to its value on the link scale."""
        if self.kind == "logit":
            return mean * (1.0 - mean)
        return mean if self.kind == "log" else 0.0 * mean + 1.0

    def moved(self, means: np.ndarray, move: np.ndarray | float) -> np.ndarray:
        """Return the means after adding a small `move` on the link scale, to first order, clipped to their range."""
        return self.within(NUMPY, means + move * self.slope(means))

    def shifted(self, means: np.ndarray, move: np.ndarray | float) -> np.ndarray:
        """Return the means after adding `move` on the link scale: exactly under the log link, else to first order."""
        if self.kind == "log":
            return self.within(NUMPY, means * np.exp(np.minimum(move, 60.0)))
        return self.moved(means, move)

    def noise_unit(self, xp: Ops[A], mean: A) -> A:
        """Return the sd that the link implies at a mean m, up to a factor: sqrt(m(1 - m)) (logit), m (log) or 1."""
        return xp.sqrt(self.slope(mean)) if self.kind == "logit" else self.slope(mean)
