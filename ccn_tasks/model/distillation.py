"""Distilling the stacks (the teacher) into a network (the student), on synthetic rows made from real covariates."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.nn.network import Student
from ccn_tasks.model.nn.surface import distil
from ccn_tasks.model.nn.trunk import Size
from ccn_tasks.model.parallel import in_threads
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.lesson import Stacked, StackOutput, Taught
from ccn_tasks.model.stacks.shape import Shapes
from ccn_tasks.outcome.predictor import Cells

MIXING = 0.4  # a made-up row takes up to this share of its columns from another
FEW_ROWS = 1500  # with more real rows than this, that share is smaller
MOST_CELLS = 30_000_000
# The errors that a student is allowed:
PROGNOSIS_TOLERANCE = 0.04  # of the noise
NOISE_TOLERANCE = 0.04  # of its log
LOGIT_TOLERANCE = 0.15
EFFECT_TOLERANCE = 0.25  # of the sd between the members
SHAPE_TOLERANCE = 0.02  # of a summary's sd
AS_REAL = 0.9  # the quantile of real rows' disagreement between members, within which a mixed row is kept
MARGIN = 0.5  # of the range of the teacher's answers, by which the student's may pass them
REAL_SPREAD = 0.5  # the share of the members' variance that counts. They overfit some rows, and differ more there
LEAST_VARIANCE = 0.6
EFFORTS = (1, 3, 9)  # factors on the made-up rows and the steps, which are tried in turn
CLOSE_ENOUGH = 1.05  # a ratio of the student's RMSE to the teacher's that ends the search
EXACT = 0.01  # of the outcome's sd. It is added to both, since a smaller error is of no account
JUDGING_SHARE = 0.1  # of the real rows
MOST_JUDGING = 3000
MOST_STEPS = 15_000
SHAPE_ROWS = 12_000


class Distilled(NamedTuple):
    student: Student
    widening: float  # what to add to the log noise
    gap: float  # the student's RMSE over the teacher's, on real rows that it was not taught on


def made_up(cells: Cells, features: int, seed: int, effort: int = 1) -> Cells:
    """Return synthetic rows for distillation. Even rows copy a real row, and odd rows mix the columns of two."""
    rng = np.random.default_rng(seed)
    rows = len(next(iter(cells.values())))
    count = int(np.clip(effort * (2.5 * rows + 3000), 0, max(12_000, min(150_000, MOST_CELLS // features))))
    # Each column's extremes come first, or a rare value might be lost from a large table.
    extremes = [find(np.nan_to_num(column)) for column in cells.values() for find in (np.argmin, np.argmax)]
    real = np.append(np.unique(extremes), rng.permutation(rows))
    own = real[np.arange(count) // 2 % len(real)]
    other = rng.integers(rows, size=count)
    mixing = rng.uniform(0, MIXING * min(1.0, (FEW_ROWS / rows) ** 0.5), count) * (np.arange(count) % 2)
    return {name: column[np.where(rng.random(count) < mixing, other, own)] for name, column in cells.items()}


def teach(taught: Taught, shapes: Shapes, cells: Cells, features: Callable[[Cells], np.ndarray], run: Run) -> Distilled:
    """Distil the stacks into a student network that has a member for each fold.

    The student gets more rows and steps until it matches the teacher or stops improving. `cells` are the training rows'
    covariates, in random order. The last of those rows are held back to measure the student's error.
    """
    rows = taught.rows
    kept = len(rows) - min(int(np.ceil(JUDGING_SHARE * len(rows))), MOST_JUDGING)
    teaching = {name: column[:kept] for name, column in cells.items()}
    tried: list[Distilled] = []
    for effort in EFFORTS[:1] if run.steps else EFFORTS:
        x = features(made_up(teaching, rows.x.shape[1], run.seed, effort))
        student, widening = _followed(taught.teacher, x, rows, effort, run)
        gap = _gap(student, taught, slice(kept, None))
        if tried and gap >= tried[-1].gap:
            break
        tried.append(Distilled(student, widening, gap))
        if gap <= CLOSE_ENOUGH:
            break
    best = tried[-1]
    return best._replace(student=_with_shapes(best.student, taught, shapes, x[:SHAPE_ROWS], run))


def _gap(student: Student, taught: Taught, judging: slice) -> float:
    """Return the student's RMSE divided by the teacher's, on the `judging` rows.

    The student's residual is taken to be the teacher's, less what the student adds to the prognostic score.
    """
    rows = taught.rows[judging]
    residual = rows.y - taught.mean[judging]
    added = student.read(NUMPY, rows.x.T)[0][0] - taught.teacher.shares @ taught.held_out.means[:, judging]
    own, teachers = (np.sqrt(np.mean(rows.weight * each**2)) + EXACT for each in (residual - added, residual))
    return float(own / teachers)


def _with_shapes(student: Student, taught: Taught, shapes: Shapes, x: np.ndarray, run: Run) -> Student:
    if not shapes.stacks:
        return student
    prognosis = student.read(NUMPY, x.T)[0]
    distinct, copy_of = _distinct(taught.teacher.outcome.scaling.appended(x, prognosis[0]))
    targets = shapes.predict(distinct)[:, copy_of]
    informed = student.informed(NUMPY, x.T, prognosis).T.astype(np.float32)
    relevance = np.mean([each for stack, _ in shapes.stacks for each in stack.relevance], 0)
    tolerance = np.full(len(targets), SHAPE_TOLERANCE)
    return replace(
        student, shapes=distil(informed, targets, tolerance, [], relevance, effect_size(len(taught.rows)), run)
    )


def _followed(teacher: Stacked, x: np.ndarray, rows: Rows, effort: int, run: Run) -> tuple[Student, float]:
    """Fit a student to the teacher's means, noise and propensities, on features of shape (synthetic rows, features).

    Return the student, and a correction to add to its log noise. The noise was measured on single members of the
    teacher. The student lacks the variance between those, and has an approximation error of its own.
    """
    link = teacher.outcome.link
    shares = teacher.propensity.shares
    distinct, copy_of = _distinct(x)
    members = in_threads([partial(teacher.predict, fold, distinct) for fold in range(rows.folds)])
    means, noise, e = StackOutput(*(np.stack(each)[..., copy_of] for each in zip(*members, strict=True)))
    prognoses = np.tensordot(means, teacher.shares, (1, 0))
    like_real = _like_real_rows(link(NUMPY, prognoses))
    x = x[like_real]
    means, noise, e, prognoses = (each[..., like_real] for each in (means, noise, e, prognoses))
    prognosis = prognoses.mean(0)
    sd = 1.25 * noise.mean(0) * link.noise_unit(NUMPY, prognosis) / link.slope(prognosis)  # on the link scale
    logs = np.log(e.mean(0))
    targets = np.vstack([link(NUMPY, prognosis), np.log(noise.mean(0)), logs - logs.mean(0)])
    logit_tolerance = [LOGIT_TOLERANCE] * len(shares)
    tolerance = np.array([PROGNOSIS_TOLERANCE * min(np.median(sd), 1.0), NOISE_TOLERANCE, *logit_tolerance])

    regressions = list(teacher.regressions())
    stacks = [teacher.outcome.means, *teacher.propensity.stacks]
    relevance = np.mean([each[: x.shape[1]] for stack in stacks for each in stack.relevance], 0)
    shared = distil(x, targets, tolerance, regressions, relevance, _size(len(rows), effort), run)
    margin = MARGIN * np.ptp(targets, axis=1, keepdims=True) * (np.arange(len(targets)) == 0)[:, None]
    low = targets.min(1, keepdims=True) - margin
    high = targets.max(1, keepdims=True) + margin
    linked = shared.predict(x)[0].clip(low[0], high[0]).astype(np.float64)
    followed = link.inverse(NUMPY, linked)

    effects = (means - prognoses[:, None]) / link.slope(followed)
    scaling = float(followed.mean()), float(followed.std()) + 1e-3
    reach = (1 + MARGIN) * float(np.abs(effects).max())
    student = Student(link, shared, shared, low, high, reach, scaling, shares, len(teacher.shares))
    informed = student.informed(NUMPY, x.T, followed[None]).T.astype(np.float32)
    tolerance = EFFECT_TOLERANCE * np.sqrt(effects.var(0).mean(1)) + 1e-4
    relevance = np.mean(teacher.effect_relevance, 0)
    size = (effect_size if teacher.has_simple_effects else _size)(len(rows), effort)
    surface = distil(informed, effects.mean(0), tolerance, regressions, relevance, size, run)
    student = replace(student, effects=surface.refitted(informed, effects.reshape(-1, len(x))))

    missed = np.quantile(np.abs(linked - targets[0]) / sd, 0.85) / 1.44  # as an sd, for which intervals would hold
    apart = np.median(np.abs(link(NUMPY, prognoses) - targets[0]) / sd) / 0.6745
    return student, 0.5 * float(np.log(max(1 + missed**2 - REAL_SPREAD * apart**2, LEAST_VARIANCE)))


def _distinct(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows and each row's index among them, so that the slow stacks predict no copy twice."""
    whole_rows = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}")[:, 0]
    _, first, copy_of = np.unique(whole_rows, return_index=True, return_inverse=True)
    return x[first], copy_of


def _like_real_rows(by_member: np.ndarray) -> np.ndarray:
    """Return a mask of the synthetic rows to train on: the real ones, and mixed ones on which the members agree.

    Where covariates are correlated, mixing can make unrealistic rows. The members then differ far more than usual, and
    fitting their predictions would spoil the fit to realistic rows.
    """
    apart = by_member.std(0)
    is_real = np.arange(len(apart)) % 2 == 0
    return is_real | (apart <= np.quantile(apart[is_real], AS_REAL))


def effect_size(rows: int, effort: int = 1) -> Size:
    """Return the `Size` of the network that is distilled from effects. It is smaller than the one for means."""
    size = _size(rows, effort)
    return replace(size, width=32, depth=2, curved=8, pieces=12, steps=size.steps // 2)


def _size(rows: int, effort: int) -> Size:
    return Size(
        width=64,
        depth=2 if rows < 1000 else 3,
        curved=14,
        pieces=24,
        steps=int(min(effort * np.clip(14 * rows**0.5, 350, 5000), MOST_STEPS)),
        batch=256 if rows < 5000 else 512,
        decay=0.004 * min(1.0, 3000 / rows) / effort**1.5,  # so that it does not overfit a small table
    )
