"""Telling a real gain in utility from rounding error. ONNX graphs use single precision, so last digits are noise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ccn_tasks.arrays import A, InferenceOps, Operand
from ccn_tasks.decision.engines.expectation import Payoff
from ccn_tasks.decision.expressions.language import COMPARISONS, STATISTICS, Inputs, Node, apply, evaluate
from ccn_tasks.outcome.support import Support

RESOLUTION = 1e-5  # of a probability, and of the outcome in units of its scale
LAST_DIGITS = 1e-13  # of any number in double precision


def rounding(
    xp: InferenceOps[A], payoff: Payoff, value: A, means: Sequence[A], supports: Sequence[Support], columns: Inputs
) -> A:
    """Return an estimate of the rounding error in each row's criterion `value`, given the outcomes' `means`.

    The estimate scales with the criterion's units, and hardly changes when a constant is added to the criterion.
    """
    scales: list[Any] = [
        support.scale * (xp.abs(mean) if support.log else 1.0) for mean, support in zip(means, supports, strict=True)
    ]
    if isinstance(payoff, Node):
        error = _propagated(xp, payoff, means, [RESOLUTION * scale for scale in scales], columns)[1]
    else:  # a Python function is opaque, so assume that it gives a probability or is in the outcome's units
        error = RESOLUTION * xp.minimum(xp.abs(value), xp.maximum(scales[0], 1.0))
    total = LAST_DIGITS * xp.abs(value) + (0.0 if error is None else error)
    return xp.where(xp.isfinite(total), total, 0.0)


def near_best(xp: InferenceOps[A], values: Sequence[A], errors: Sequence[A]) -> list[A]:
    """Return, for each arm, a mask of the rows where it is best or within rounding of it. Closed arms must be -inf."""
    floor = values[0] - 0.5 * errors[0]
    for value, error in zip(values[1:], errors[1:], strict=True):
        floor = xp.maximum(floor, value - 0.5 * error)
    return [value + 0.5 * error >= floor for value, error in zip(values, errors, strict=True)]


def _propagated(
    xp: InferenceOps, node: Node, y: Sequence[Operand], error: Sequence[Operand], columns: Inputs
) -> tuple[Operand, Operand | None]:
    """Return a tree's value at `y` and its first-order error. The error is None if the tree reads no outcome."""
    if not node.has_y:
        return evaluate(xp, node.with_statistics(lambda each: each.args[0]), None, columns), None
    if node.op == "y":
        return y[node.value], error[node.value]
    if node.op in STATISTICS:
        value, moved = _propagated(xp, node.args[0], y, error, columns)
        return 0.0 * value if node.op == "std" else value, moved
    args, errors = zip(*(_propagated(xp, arg, y, error, columns) for arg in node.args), strict=True)
    value = apply(xp, node.op, args)
    if node.op in (*COMPARISONS, "and", "or"):
        return value, np.float64(RESOLUTION)
    if node.op == "where" and errors[0] is None:
        return value, apply(xp, "where", [args[0], *(np.float64(0) if each is None else each for each in errors[1:])])
    total: Operand = np.float64(0)
    for at, moved in enumerate(errors):
        if moved is None:
            continue
        if node.op == "where" and at == 0:
            moved = moved * apply(xp, "abs", [args[1] - args[2]])
        elif node.op not in ("where", "min", "max"):  # either side of those may be taken, wherever the mean lies
            moved = apply(xp, "abs", [apply(xp, node.op, [*args[:at], args[at] + moved, *args[at + 1 :]]) - value])
        total = total + moved
    return value, total
