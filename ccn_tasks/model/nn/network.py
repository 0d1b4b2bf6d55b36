"""The default architecture: two surfaces that follow the stacks, and g around the means that they give."""

from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import A, Array, Ops
from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.g import G, Given
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.nn.surface import Surface
from ccn_tasks.outcome.law import Law


@dataclass(frozen=True)
class Student:
    """What the stacks taught. `shared` gives the prognostic score on the link scale, the log noise, and e's logits.

    Its last layer is phi_A. `effects` reads the features and the prognostic score, and gives each member's and arm's
    distance from that score, in units of the link's slope.
    """

    link: Link
    shared: Surface
    effects: Surface
    low: np.ndarray  # (outputs of `shared`, 1): no output goes far beyond what the teacher said
    high: np.ndarray
    reach: float  # the same for `effects`, on either side
    scaling: tuple[float, float]  # the prognostic score's mean and sd
    shares: np.ndarray  # of the arms

    def read(self, xp: Ops[A], x: A) -> tuple[A, A, A]:
        """The prognostic score and the log noise as (1, rows), and e as (arms, rows)."""
        outputs = xp.clip(self.shared(xp, x), self.low, self.high)
        linked, noise, logits = xp.split(outputs, [1, 1, len(self.shares)], 0)
        return self.link.inverse(xp, linked), noise, xp.softmax(logits[None])[0]

    def informed(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """The features that `effects` reads."""
        return xp.concatenate([x, (prognosis - self.scaling[0]) * (1 / self.scaling[1])])

    def means(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """(members, arms, rows)."""
        effects = xp.clip(self.effects(xp, self.informed(xp, x, prognosis)), -self.reach, self.reach)
        means = self.link.within(xp, prognosis + self.link.slope(prognosis) * effects)
        return means.reshape((self.members, len(self.shares), -1))

    @property
    def members(self) -> int:
        return len(self.effects.readout) // len(self.shares)

    def averaged(self) -> "Student":
        """A single member, which gives the mean of these."""
        readout, bias = (
            each.reshape(self.members, len(self.shares), -1).mean(0)
            for each in (self.effects.readout, self.effects.bias)
        )
        return replace(self, effects=replace(self.effects, readout=readout, bias=bias))


@dataclass(frozen=True)
class Network:
    """With `reads_e` false, as in CCN, g is not told the propensities."""

    student: Student
    damping: Damping
    g: G
    family: Family
    widening: float  # added to the log noise
    reads_e: bool

    def __call__(self, xp: Ops, x: Array) -> tuple[list[Law], Array]:
        """Each arm's law for every member, and e. This one code serves torch, NumPy and ONNX."""
        prognosis, noise, e = self.student.read(xp, x)
        means = self.damping(xp, self.student.means(xp, x, prognosis), e)
        phi_w = self.g.represent(xp, x)
        arms = len(self.student.shares)
        laws = []
        for arm in range(arms):
            told = given(xp, means[:, arm : arm + 1], prognosis, noise + self.widening, e, self.reads_e)
            design = np.append(1.0, np.arange(arms) == arm)[:, None]
            laws.append(self.g.law(xp, self.family, told, phi_w, design))
        return laws, e


def given(xp: Ops, mean: Array, prognosis: Array, noise: Array, e: Array, reads_e: bool) -> Given:
    """What g is told. Only the mean has an axis of members already. Of two arms' propensities, one says it all."""
    logs = xp.log(e + 0.01)
    logs = logs[1:] - logs[:1] if e.shape[0] == 2 else logs
    return Given(mean, prognosis[None], noise[None], (logs * float(reads_e))[None])
