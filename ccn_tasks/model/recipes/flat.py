"""No covariates at all: what is left when every other recipe predicts the mean worse than the arms' averages do."""

from dataclasses import dataclass

from ccn_tasks.model.recipes.blank import Task, blank_network, blank_prior
from ccn_tasks.model.training import Start


@dataclass(frozen=True)
class Flat:
    name: str = "flat"
    rate: float = 0.035

    def start(self, task: Task) -> Start:
        network = blank_network(task)
        prior = blank_prior(task, network)
        prior.speed[prior.at.g.slopes] = 0
        return Start(network, prior, self.rate)
