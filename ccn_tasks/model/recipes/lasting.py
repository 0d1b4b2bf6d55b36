"""For a time to an event: an early group and a lasting one, whose odds the covariates set, as in a cure model.

A shift of the location cannot give curves that fall together and then level off apart. The g-loss is slow to find such
a shape where most times are censored, so the mixture starts from an EM fit, and its prior is centred there.
"""

from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.model.mixtures import COMPONENTS
from ccn_tasks.model.network import LOCATION, MASS, SHAPE, SPREAD, Table
from ccn_tasks.model.recipes.blank import FORM, Task, blank_network, blank_prior, by_input
from ccn_tasks.model.training import SHAPED_ROWS, Start
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.censored import censored_mixture
from ccn_tasks.regression.noise import Noise
from ccn_tasks.regression.rows import Rows

OWN_DECAY = 8.0  # times that of the slopes that the arms share
ARM_DECAY = 1.0  # on an arm's log-odds of lasting
FITTED_SPEED = 0.3  # at full speed, Adam's first steps would blur the narrow components


@dataclass(frozen=True)
class Lasting:
    name: str = "lasting"
    rate: float = 0.025

    def start(self, task: Task) -> Start | None:
        rows, atoms = task.pilots.rows, task.family.atoms
        if rows.censored is None or task.stacked:
            return None
        network = blank_network(task)
        assert network.g.table
        level, slopes = network.g.table.level.copy(), network.g.table.slopes.copy()
        locations = network.g.level.copy()
        for member in range(rows.folds):
            shape = _shape(rows[rows.fold != member][:SHAPED_ROWS], task.family.support)
            parts = np.log(COMPONENTS * shape.chance), shape.centre - shape.mean, np.log(shape.scale)
            level[member, atoms:, :1] = np.vstack(parts)
            locations[member, LOCATION, 0] = shape.mean
            slopes[member, atoms : atoms + COMPONENTS, SHAPE] = _sides(shape)
        network = replace(network, g=replace(network.g, level=locations, table=Table(level, slopes)))

        prior = replace(blank_prior(task, network), groups=[], learns_ridge=True)
        at, features = prior.at.g.slopes, rows.x.shape[1]
        prior.prune(FORM, by_input(at[:, :, [SPREAD, MASS]]))
        prior.waits[:] = False
        prior.decay[at[:, :, LOCATION]] = 4 * features
        prior.decay[at[:, 0, SHAPE]] = features
        prior.decay[at[:, 1:, SHAPE]] = OWN_DECAY * features
        prior.decay[prior.at.g.level[:, SHAPE]] = ARM_DECAY
        assert prior.at.g.table
        for fitted in (prior.at.g.level[:, :SHAPE], prior.at.g.table.level, prior.at.g.table.slopes):
            prior.speed[fitted] *= FITTED_SPEED
        return Start(network, prior, self.rate)


def _shape(rows: Rows, support: Support) -> Noise:
    """Of the times on the latent scale, whatever the arm and the covariates."""
    assert rows.censored is not None
    seen = np.isnan(rows.censored)
    time = np.where(seen, rows.y, rows.censored)
    body = time > 0
    return censored_mixture(support.latent(NUMPY, time[body]), seen[body], rows.weight[body])


def _sides(shape: Noise) -> np.ndarray:
    """Each component's rank among the times, from -1/2 to 1/2, so that the shape channel is the log-odds of lasting."""
    rank = np.sign(shape.centre - shape.centre.T) @ shape.chance[:, 0]
    return (rank - rank.min()) / np.ptp(rank) - 0.5
