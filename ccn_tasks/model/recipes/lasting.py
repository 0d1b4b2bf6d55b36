"""For a time to an event: an early group and a lasting one, whose odds the covariates set, as in a cure model.

A shift of the location cannot give curves that fall together and then level off apart.
"""

from dataclasses import dataclass, replace

from ccn_tasks.model.network import LOCATION, MASS, SHAPE, SPREAD, Table
from ccn_tasks.model.recipes.blank import FORM, Task, blank_network, blank_prior, by_input
from ccn_tasks.model.training import Start

# For each component:
OFFSETS = (-1.0, -0.6, 0.6, 1.0)
LOG_WIDTHS = (-0.5, -0.8, -0.5, -0.5)
SIDES = (-0.5, -0.5, 0.5, 0.5)  # so that the shape channel is the log-odds of lasting
OWN_DECAY = 8.0  # times that of the slopes that the arms share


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
        level[:, atoms + len(SIDES) :, 0] = (*OFFSETS, *LOG_WIDTHS)
        slopes[:, atoms : atoms + len(SIDES), SHAPE] = SIDES
        network = replace(network, g=replace(network.g, table=Table(level, slopes)))

        prior = replace(blank_prior(task, network), groups=[], learns_ridge=True)
        at, features = prior.at.g.slopes, rows.x.shape[1]
        prior.prune(FORM, by_input(at[:, :, [SPREAD, MASS]]))
        prior.waits[:] = False
        prior.decay[at[:, :, LOCATION]] = 4 * features
        prior.decay[at[:, 0, SHAPE]] = features
        prior.decay[at[:, 1:, SHAPE]] = OWN_DECAY * features
        return Start(network, prior, self.rate)
