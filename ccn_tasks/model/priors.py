"""Priors over a network's weights, applied as gradients on one flat vector. Costs are in nats.

The constants were chosen on the development seeds of the benchmarks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ccn_tasks.model.network import CHANNELS, Network
from ccn_tasks.regression.evidence import UNITS


@dataclass(frozen=True)
class Recipe:
    """One kind of ensemble member.

    A dense one has weight decay in place of pruning. A smooth one has tanh units, and takes its location's start and
    priors from `evidence.fit`.
    """

    name: str
    width: int
    growth: int
    deep: int
    rate: float = 0.035
    steps: float = 1.0
    dense: bool = False
    smooth: bool = False


SPARSE = Recipe("sparse", width=6, growth=1, deep=3)
SHARP = Recipe("sharp", width=4, growth=1, deep=2)
SMOOTH = Recipe("smooth", width=UNITS, growth=0, deep=0, rate=0.025, smooth=True)
DENSE = Recipe("dense", width=24, growth=0, deep=12, rate=0.015, steps=1.5, dense=True)


class Prior:
    """Quadratic costs, plus `cost * log(1 + norm / size)` for groups of weights, which prunes whole groups.

    `index` gives each parameter's positions in the flat vector. Sizes are in standard errors, since the outcome's
    spread may be many times its noise.
    """

    def __init__(self, network: Network, recipe: Recipe, index: dict[str, Tensor], arm_rows: Tensor) -> None:
        layout, self.rows = network.layout, float(arm_rows.sum())
        self.groups: list[Tensor] = []
        self.facts: list[Tensor] = []
        total = sum(part.numel() for part in index.values())
        self.decay, self.swept, self.centre, self.relents = arm_rows.new_zeros(4, total)

        m, width, hidden, plain, s = layout.members, layout.width, layout.hidden, layout.features, layout.representation
        inputs = torch.cat([index["first"][..., :-1], index["from_terms"]], 2)
        phi_w, phi_a, deep = inputs[:, :width], inputs[:, width:hidden], index["deep"]
        linear, head = (part.unflatten(1, (layout.heads, CHANNELS)) for part in (inputs[:, hidden:], index["head"]))
        slopes = linear[:, :, 0, :plain]

        self.slopes = slopes
        self.head_rows = torch.cat([arm_rows.sum(0, keepdim=True), arm_rows])[: layout.heads, None]
        if recipe.dense:
            self.swept[phi_w] = self.swept[deep] = self.swept[head[:, 0, 0]] = 1.0
            self.swept[head[:, 1:, 0]], self.decay[slopes] = 1.5, plain
        elif not recipe.smooth:
            outgoing, bent, grown = (
                torch.cat([head[:, :, 0, :s], deep], 1).mT,
                width - layout.growth,
                width + layout.growth,
            )
            self.prune(10.0, 5.0, phi_w[:, :bent], outgoing[:, :bent])  # a unit of phi_W
            self.prune(1.5, 5.0, phi_w[:, bent:], *outgoing[:, bent:grown].chunk(2, 1))  # the index
            self.prune(5.0, 2.5, outgoing[:, grown:])  # the use of phi_A and e
            self.prune(10.0, 5.0, deep, head[:, :, 0, s:].mT)  # a deep unit
            self.prune(9.0, 1.0, slopes)  # a whole linear path
            self.prune(1.5, 0.7, phi_w[..., :plain].mT, slopes.mT)  # a covariate
            self.prune(1.0, 1.0, slopes.reshape(m, -1, 1))
            self.decay[phi_w] = self.decay[deep] = 6.0
        self.prune(1.5, 1.0, linear[:, :, 0, plain:].reshape(m, -1, 1))  # a term
        self.prune(3.0, 1.0, phi_w[..., plain:].mT)
        # Spread, shape and point mass are pruned under every recipe: few covariates move them.
        for part in (linear, head):
            self.prune(10.0, 2.5, part[:, :, 1:].flatten(2).mT, by_noise=False)
            self.decay[part[:, 1:, 1:]] = 30.0
        self.decay[phi_a], self.decay[index["e"]] = 10.0 + 2 * plain, 1.0
        self.decay[index["level"][:, 1, 1:]], self.decay[index["level"][:, 2:]] = 5.0, 10.0
        self._on_table(network, index["table"])

        late = slice(2, 3 if network.support.atoms else CHANNELS)
        self.shaping = torch.cat([index["first"][:, hidden:].unflatten(1, (-1, CHANNELS)), head], 3)[
            :, :, late
        ].flatten()
        self.element = torch.cat([group.flatten() for group in self.groups])
        sizes = torch.cat([torch.full((len(group),), group.shape[1]) for group in self.groups])
        self.owner = torch.repeat_interleave(sizes).to(self.element)
        self.cost, self.relative, self.absolute = torch.cat(self.facts, 1).to(arm_rows)

    def _on_table(self, network: Network, table: Tensor) -> None:
        atoms, k, design = len(network.support.atoms), network.components, 1 + network.layout.arms
        self.centre[table] = network.plain_table().to(self.centre)
        self.decay[table[:, atoms:, 0]], self.decay[table[:, atoms:, 1:design]] = 2.0, 5.0
        self.relents[table[..., :design]] = 2.0  # a shape far from normal costs little more than one somewhat so
        self.decay[table[:, :atoms, 1:design]], self.decay[table[:, :atoms, design:]] = 0.1, 5.0
        self.decay[table[:, atoms:, design:]], self.decay[table[:, atoms:, design : design + 2]] = 50.0, 300.0
        # Offsets that followed the location or the spread would be a way round the prior on the location.
        self.decay[table[:, atoms + k : atoms + 2 * k, design : design + 2]] = 30.0 * self.rows

    def prune(self, cost: float, size: float, *parts: Tensor, by_noise: bool = True) -> None:
        """One group for each member and each position on axis 1 of the parts."""
        self.groups.append(group := torch.cat(parts, 2).flatten(0, 1))
        facts = torch.tensor([cost, size * by_noise, size * (not by_noise)])
        self.facts.append(facts[:, None].expand(-1, len(group)))

    def rescale(self, noise: float, swept: float) -> None:
        """Set the residual spread, and the strength of the weight decay that held-out rows will judge."""
        self.size = (self.relative * noise + self.absolute) / self.rows**0.5
        self.quadratic = (self.decay + self.swept * swept) / self.rows

    def learn_ridge(self, weights: Tensor, noise: float) -> None:
        """MacKay's update of the decay on the shared slopes, and on each arm's own."""
        information, decay = self.head_rows / noise**2, self.decay[self.slopes]
        determined = (information / (information + decay)).sum(2, keepdim=True)
        wanted = determined / (weights[self.slopes].square().sum(2, keepdim=True) + 1e-12)
        self.decay[self.slopes] = (decay * torch.minimum(wanted, 30 * information)).sqrt()

    def add_gradient(self, gradient: Tensor, weights: Tensor, strength: float) -> None:
        chosen = weights.index_select(0, self.element)
        norm = torch.full_like(self.cost, 1e-12).index_add_(0, self.owner, chosen * chosen).sqrt_()
        pull = self.cost / (self.size + norm).mul_(norm)
        gradient.index_add_(0, self.element, chosen.mul_(pull.index_select(0, self.owner)), alpha=strength / self.rows)
        away = weights - self.centre
        gradient.addcdiv_(self.quadratic * away, (away * away).mul_(self.relents).add_(1))
