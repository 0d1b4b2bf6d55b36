"""Many weak effects: a slope on every feature, under ridges that the evidence sets."""

from dataclasses import dataclass

from ccn_tasks.model.network import LOCATION
from ccn_tasks.model.recipes.blank import NEAR, Task, blank_network, blank_prior
from ccn_tasks.model.training import Start


@dataclass(frozen=True)
class Linear:
    name: str = "linear"
    rate: float = 0.025

    def start(self, task: Task) -> Start | None:
        pilots = task.pilots
        if pilots.ridge_error() > NEAR * min(task.bar, pilots.error(pilots.guess(pilots.expansions))):
            return None
        network = blank_network(task)
        prior = blank_prior(task, network)
        prior.decay[prior.at.g.slopes[:, :, LOCATION]] = pilots.rows.x.shape[1] / task.noise**2
        prior.learns_ridge = True
        return Start(network, prior, self.rate, task.effort)
