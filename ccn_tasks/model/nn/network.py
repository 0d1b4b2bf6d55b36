"""The default architecture: two surfaces that follow the stacks, and g around the means that they give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import A, Array, InferenceOps, Ops
from ccn_tasks.data.study.doses import Doses
from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.g import G, Given
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.nn.surface import Surface
from ccn_tasks.model.periods import Periods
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
    points: int  # at which a member gives a mean: the arms, or for a dose its knots
    shapes: Surface | None = None  # reads what `effects` does, and follows the stacks of shapes, if there are any

    def read(self, xp: Ops[A], x: A) -> tuple[A, A, A]:
        """The prognostic score and the log noise as (1, rows), and e as (arms, rows)."""
        outputs = xp.clip(self.shared(xp, x), self.low, self.high)
        linked, noise, logits = xp.split(outputs, [1, 1, len(self.shares)], 0)
        return self.link.inverse(xp, linked), noise, xp.softmax(logits[None])[0]

    def informed(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """The features that `effects` reads."""
        return xp.concatenate([x, (prognosis - self.scaling[0]) * (1 / self.scaling[1])])

    def means(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """(members, points, rows)."""
        effects = xp.clip(self.effects(xp, self.informed(xp, x, prognosis)), -self.reach, self.reach)
        means = self.link.within(xp, prognosis + self.link.slope(prognosis) * effects)
        return means.reshape((self.members, self.points, -1))

    def shape(self, xp: Ops[A], x: A, prognosis: A) -> A | np.ndarray:
        """(summaries, rows)."""
        return self.shapes(xp, self.informed(xp, x, prognosis)) if self.shapes else np.empty((0, 1))

    @property
    def members(self) -> int:
        return len(self.effects.readout) // self.points

    def averaged(self) -> "Student":
        """A single member, which gives the mean of these."""
        readout, bias = (
            each.reshape(self.members, self.points, -1).mean(0) for each in (self.effects.readout, self.effects.bias)
        )
        return replace(self, effects=replace(self.effects, readout=readout, bias=bias))


@dataclass(frozen=True)
class Network:
    """With `reads_e` false, as in CCN, g is not told the propensities."""

    student: Student
    damping: Damping | None  # a dose has none, since one that is out of reach is never chosen
    g: G
    family: Family
    widening: float  # added to the log noise
    reads_e: bool
    periods: Periods | None = None  # of a roll-out

    def __call__(
        self,
        xp: InferenceOps,
        x: Array,
        doses: Doses | None = None,
        amounts: Sequence[Array] = (),
        after: Array | None = None,
    ) -> tuple[list[Law], Array]:
        """Each arm's law for every member, and e. This one code serves NumPy and ONNX.

        With `doses`, the laws are at the `amounts`, each of which is (rows or 1,). In a roll-out, they are those
        for each row's periods `after` the start.
        """
        prognosis, noise, e = self.student.read(xp, x)
        means = self.student.means(xp, x, prognosis)
        means = self.damping(xp, means, e) if self.damping else means
        phi_w = self.g.represent(xp, x)
        shape = self.student.shape(xp, x, prognosis)
        laws = []
        in_period = iter(self.periods(xp, after, means) if self.periods else ())
        for mean, design in self._at_doses(xp, means, doses, amounts) if doses else _under_arms(means):
            told = given(xp, mean, prognosis, noise + self.widening, e, shape, self.reads_e)
            moved = told
            if own := next(in_period, None):
                moved = told._replace(mean=self.student.link.within(xp, own[0]), noise=told.noise + own[1])
            laws.append(self.g.law(xp, self.family, told, phi_w, design, moved))
        return laws, e

    def _at_doses(self, xp: Ops, means: Array, doses: Doses, amounts: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
        for dose in amounts:
            mean = xp.sum(means * xp.single(doses.basis(xp, dose)), 1)[:, None]
            blend = xp.single(doses.blend(xp, dose))
            yield self.student.link.within(xp, mean), xp.concatenate([0.0 * blend[:1] + 1.0, blend])


def _under_arms(means: Array) -> Iterator[tuple[Array, Array]]:
    """Each arm's mean, and its column of `Rows.design`."""
    arms = means.shape[1]
    for arm in range(arms):
        yield means[:, arm : arm + 1], np.append(1.0, np.arange(arms) == arm)[:, None]


def given(xp: Ops, mean: Array, prognosis: Array, noise: Array, e: Array, shape: Array, reads_e: bool) -> Given:
    """What g is told. Only the mean has an axis of members already. Of two arms' propensities, one says it all."""
    logs = xp.log(e + 0.01)
    logs = logs[1:] - logs[:1] if e.shape[0] == 2 else logs
    return Given(mean, prognosis[None], noise[None], (logs * float(reads_e))[None], shape[None])
