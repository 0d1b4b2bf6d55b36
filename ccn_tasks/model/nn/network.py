"""The default architecture: networks distilled from the stacks give the means, and g the distribution around them."""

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
    """The networks that were distilled from the stacks, which predict the means, the noise and the propensities.

    `shared` gives the prognostic score on the link scale, the log noise, and the propensities' logits. Its last layer
    is phi_A. `effects` reads the features and the prognostic score, and gives each member's and arm's distance from
    that score, in units of the link's slope.
    """

    link: Link
    shared: Surface
    effects: Surface
    low: np.ndarray  # (outputs of `shared`, 1): outputs are clipped to near the teacher's range
    high: np.ndarray
    reach: float  # the outputs of `effects` are clipped to this, on either side of zero
    scaling: tuple[float, float]  # the prognostic score's mean and sd
    shares: np.ndarray  # of the arms
    points: int  # how many means a member gives: one for each arm, or for each knot of a dose
    shapes: Surface | None = None  # reads what `effects` does, and follows the stacks of shapes, if there are any

    def read(self, xp: Ops[A], x: A) -> tuple[A, A, A]:
        """Return the prognostic score and the log noise, each (1, rows), and the propensities as (arms, rows)."""
        outputs = xp.clip(self.shared(xp, x), self.low, self.high)
        linked, noise, logits = xp.split(outputs, [1, 1, len(self.shares)], 0)
        return self.link.inverse(xp, linked), noise, xp.softmax(logits[None])[0]

    def informed(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """Return the features with the standardised prognostic score appended, which is the input of `effects`."""
        return xp.concatenate([x, (prognosis - self.scaling[0]) * (1 / self.scaling[1])])

    def means(self, xp: Ops[A], x: A, prognosis: A) -> A:
        """Return each member's mean outcome under each arm, or at each knot of a dose, as (members, points, rows)."""
        effects = xp.clip(self.effects(xp, self.informed(xp, x, prognosis)), -self.reach, self.reach)
        means = self.link.within(xp, prognosis + self.link.slope(prognosis) * effects)
        return means.reshape((self.members, self.points, -1))

    def shape(self, xp: Ops[A], x: A, prognosis: A) -> A | np.ndarray:
        """Return the predicted summaries of the distribution's shape, as (summaries, rows). There may be none."""
        return self.shapes(xp, self.informed(xp, x, prognosis)) if self.shapes else np.empty((0, 1))

    @property
    def members(self) -> int:
        return len(self.effects.readout) // self.points

    def averaged(self) -> "Student":
        """Return a student with a single member, whose effects are the average of these members'."""
        readout, bias = (
            each.reshape(self.members, self.points, -1).mean(0) for each in (self.effects.readout, self.effects.bias)
        )
        return replace(self, effects=replace(self.effects, readout=readout, bias=bias))


@dataclass(frozen=True)
class Network:
    """The whole default model: the student's means, then g. With `reads_e` false, as in CCN, g gets no propensities."""

    student: Student
    damping: Damping | None  # None for a dose, since an unsupported dose is never chosen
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
        """Return each arm's law for every member, and the propensities. The same code serves NumPy and ONNX.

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
    """Yield, for each arm, its means and its column of the design matrix (a one, then the arms' indicators)."""
    arms = means.shape[1]
    for arm in range(arms):
        yield means[:, arm : arm + 1], np.append(1.0, np.arange(arms) == arm)[:, None]


def given(xp: Ops, mean: Array, prognosis: Array, noise: Array, e: Array, shape: Array, reads_e: bool) -> Given:
    """Assemble g's inputs as a `Given`. Only `mean` already has an axis of members. Two arms give one log-odds of e."""
    logs = xp.log(e + 0.01)
    logs = logs[1:] - logs[:1] if e.shape[0] == 2 else logs
    return Given(mean, prognosis[None], noise[None], (logs * float(reads_e))[None], shape[None])
