"""Curved effects of several covariates, on tanh units that level off where an arm has no rows.

The location and its priors start from MacKay's evidence scheme, and the g-loss goes on from there.
"""

from dataclasses import dataclass

import numpy as np

from ccn_tasks.model.mixtures import body_moments
from ccn_tasks.model.network import LOCATION
from ccn_tasks.model.recipes.blank import NEAR, Task, blank_network, blank_prior
from ccn_tasks.model.training import Start
from ccn_tasks.regression import evidence


@dataclass(frozen=True)
class Smooth:
    name: str = "smooth"
    rate: float = 0.025
    stride: float = 8.0  # a fitted weight's speed, over its standard error
    few_rows: int = 1000  # with fewer, its pilot must beat the first network, and not just come near
    most_rows: int = 25_000

    def start(self, task: Task) -> Start | None:
        pilots, first, steps = task.pilots, task.first, task.run.steps
        if first is None or task.stacked or not (task.per_arm and pilots.located) or len(pilots.rows) >= self.most_rows:
            return None
        spreads = (first.weight * first.scale.log()).sum(1).exp().numpy()
        steps = min(evidence.STEPS, 1 + steps // 10) if steps else evidence.STEPS
        rival = pilots.rows.own(body_moments(first)[0][:, 0].numpy())
        # A fit of the location alone cannot be judged beside a network whose shape explains much.
        near = 1.0 if len(pilots.rows) < self.few_rows else NEAR if task.normal else np.inf
        if not (posteriors := pilots.smooth_fits(spreads, rival, near, seed=task.run.seed, steps=steps)):
            return None

        network = blank_network(task, bounded=evidence.UNITS)
        prior, weights = blank_prior(task, network), network.vector()
        assert prior.at.phi_w
        units, g = prior.at.phi_w.units, prior.at.g
        slopes, readout, level = g.slopes[:, :, LOCATION], g.readout[:, :, LOCATION], g.level[:, LOCATION, :, None]
        for unread in (units.weight, slopes):
            weights[unread] = prior.speed[unread] = 0
        for member, found in enumerate(posteriors):
            inner = np.hstack([units.weight[member][:, found.columns], units.bias[member]])
            outer = np.hstack([readout[member], slopes[member][:, found.columns], level[member]])
            at = np.append(inner, outer)
            weights[at] = found.mode
            prior.decay[at] = found.precision
            prior.speed[at] = np.minimum(self.stride * found.spread, 1)
        prior.speed[level] = 1.0
        return Start(network.holding(weights), prior, self.rate, task.effort)
