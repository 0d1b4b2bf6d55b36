"""An outcome cut into bins, so that a function of several outcomes can be summed over their combinations."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Generic, NamedTuple

import numpy as np

from ccn_tasks.arrays import A, Operand
from ccn_tasks.outcome.law import Law

REACH = 2.9  # the normal score of the outermost quantile that is cut at
LEAST_MASS = 1e-7  # single precision cannot tell the mean of a bin with less


class Bins(NamedTuple, Generic[A]):
    """Each row's bins, in increasing order. The second axis has an entry for each set of breaks, usually one."""

    values: A  # (bins, 1 or more, rows): the outcome's mean in each
    levels: A  # (bins - 1, 1 or more, rows): the CDF at the end of each but the last


def binned(law: Law[A], breaks: Sequence[Operand], quantiles: int) -> Bins[A]:
    """Cut a one-member law into bins at the `breaks` and at this many quantiles. A point mass gets its own bin.

    A break is a number, one for each row, or several for each row.
    """
    xp = law.xp
    support = law.support
    if not support.body:
        masses = xp.double(law.mass)[0][:, None]
        return Bins(law.atoms[0][:, None] + 0.0 * masses, xp.cumsum(masses, 0)[: len(support.atoms) - 1])

    edges = _edges(law, breaks, quantiles)
    count, copies = edges.shape[:2]
    flat = edges.reshape((count * copies, -1))
    step = support.step or 0.0

    def in_bins(upto_edges: A, in_all: A) -> A:
        upto = upto_edges.reshape((count, copies, -1))
        return xp.concatenate([upto[:1], upto[1:] - upto[: count - 1], in_all - upto[count - 1 :]])

    mass, moment = map(in_bins, law.below(flat + 0.5 * step), law.below(None))
    means = support.origin + moment / xp.maximum(mass, LEAST_MASS)
    # A bin that holds one possible value is squeezed onto exactly that.
    least = edges + (step * (1 + 1e-9) if step else 2.0 * _hair(law, edges))
    means = xp.concatenate([means[:1], xp.maximum(means[1:], least)])
    values = xp.concatenate([xp.minimum(means[:count], edges), means[count:]])
    return Bins(values, law.cdf(flat).reshape((count, copies, -1)))


def _edges(law: Law[A], breaks: Sequence[Operand], quantiles: int) -> A:
    """Return the sorted values at which bins end, as (edges, 1 or more, rows). There are at least two edges."""
    xp = law.xp
    support = law.support
    step = support.step
    zeros = law.zeros[None]
    groups = []
    if quantiles:
        levels = np.array([[NormalDist().cdf(score)] for score in np.linspace(-REACH, REACH, quantiles)])
        # Any edges in order will do. At the median, neighbouring levels lie 1.6 times their scores apart in log-odds.
        slack = 0.7 * 2 * REACH / quantiles
        y = support.outcome(xp, law.latent_quantile(law.zeros + levels, slack))[:, None]
        groups.append(support.on_lattice(xp.floor(y / step)) if step else y)
    for edge in (zeros + each for each in breaks or ([] if quantiles else [0.0])):
        if step:
            groups += [support.on_lattice(xp.floor(edge / step + shift)) for shift in (-0.5, 0.5)]
        else:
            groups += [edge - _hair(law, edge), edge]
    for atom in (zeros + each for each in support.atoms):
        groups += [atom - (step or _hair(law, atom)), atom]
    if len(groups) == 1:
        return groups[0]
    widest = 0.0 * max(groups, key=lambda group: group.shape[1])[:1]
    return xp.sort(xp.concatenate([group + widest for group in groups]))


def _hair(law: Law[A], y: A) -> A:
    """Return a tiny distance from y that survives rounding, but holds no mass of the law's continuous part."""
    return 1e-12 * law.xp.abs(y) + law.support.hair
