"""Steps, hinges and their products, found by a penalised search, beside a few units. All are pruned."""

from dataclasses import dataclass, replace

import numpy as np

from ccn_tasks.model.network import LOCATION, Network
from ccn_tasks.model.priors import Pruning
from ccn_tasks.model.recipes.blank import NEAR, Task, blank_network, by_input
from ccn_tasks.model.recipes.sparse import pruning_prior
from ccn_tasks.model.training import Start
from ccn_tasks.regression.terms import Factor

TERM = Pruning(cost=1.5, size=1.0)
TERM_IN_UNITS = Pruning(cost=3.0, size=1.0)


@dataclass(frozen=True)
class Sharp:
    name: str = "sharp"
    bent: int = 3
    rate: float = 0.035

    def start(self, task: Task) -> Start | None:
        pilots = task.pilots
        every = {factors for found in pilots.expansions for factors in found.products}
        if task.first is not None and (not every or pilots.error(pilots.guess(pilots.expansions)) > NEAR * task.bar):
            return None
        products = sorted(every, key=lambda factors: (len(factors), factors))
        network = blank_network(task, bent=self.bent, products=products)
        if pilots.located:
            network = _at_least_squares(network, task, products)

        prior, features = pruning_prior(task, network), pilots.rows.x.shape[1]
        assert prior.at.phi_w
        by_term, in_units = prior.at.g.slopes[..., features:], prior.at.phi_w.units.weight[..., features:]
        prior.prune(TERM, by_term[:, :, LOCATION].reshape(len(by_term), -1, 1))
        prior.prune(TERM_IN_UNITS, by_input(in_units))
        for member, found in enumerate(pilots.expansions):  # the other members' terms were chosen on this one's fold
            foreign = np.array([factors not in found.products for factors in products], bool)
            prior.speed[by_term[member][..., foreign]] = prior.speed[in_units[member][..., foreign]] = 0
        return Start(network, prior, self.rate, task.effort if pilots.located or task.stacked else 1.0)


def _at_least_squares(network: Network, task: Task, products: list[tuple[Factor, ...]]) -> Network:
    slopes, level = network.g.slopes.copy(), network.g.level.copy()
    features = task.pilots.rows.x.shape[1]
    for member, found in enumerate(task.pilots.expansions):
        for term, coefficient in zip(found.terms, found.coefficients, strict=True):
            if not term.factors:
                level[member, LOCATION, term.row] += coefficient
            elif network.scaling is not None and (task.per_arm or not term.row):
                at = features + products.index(term.factors)
                mean, factor = network.scaling[:, at, 0]
                slopes[member, term.row, LOCATION, at] += coefficient / factor
                level[member, LOCATION, term.row] += coefficient * mean
    return replace(network, g=replace(network.g, slopes=slopes, level=level))
