"""Priors over a network's weights, applied as gradients on one flat vector."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ccn_tasks.model.network import CHANNELS, Network


@dataclass(frozen=True)
class Recipe:
    """One kind of ensemble member. Costs are in nats."""

    name: str
    width: int = 6
    growth: int = 1
    deep: int = 3
    dense: bool = False  # weight decay, chosen on held-out rows, in place of pruning
    steps: float = 1.0
    rate: float = 0.035
    unit: float = 10.0
    unit_size: float = 5.0
    grow_unit: float = 1.5
    covariate: float = 1.5
    covariate_size: float = 0.7
    cell: float = 1.0
    cell_size: float = 1.0
    column: float = 9.0
    side: float = 10.0
    side_size: float = 2.5
    decay: float = 3.0
    shape: float = 2.0
    arm_shape: float = 5.0
    deviation: float = 1.5
    hidden_decay: float = 1.0
    top: float = 1.0
    bottom: float = 0.005
    warm: float = 0.05


SPARSE = Recipe("sparse")
SHARP = Recipe("sharp", width=4, growth=1, deep=2)
DENSE = Recipe("dense", width=24, growth=0, deep=12, dense=True, rate=0.015, steps=1.5)


class Prior:
    """Quadratic costs, plus `cost * log(1 + norm / size)` for groups of weights, which prunes whole groups.

    Sizes are in standard errors, since the outcome's spread may be many times its noise.
    """

    def __init__(self, network: Network, recipe: Recipe, index: dict[str, Tensor], rows: int) -> None:
        layout, self.rows = network.layout, rows
        self.members: list[Tensor] = []
        self.facts: list[Tensor] = []
        total = sum(part.numel() for part in index.values())
        self.decay, self.path, self.centre, self.relents = torch.zeros(4, total)

        m, width, hidden, heads = layout.members, layout.width, layout.hidden, layout.heads
        inputs = torch.cat([index["first"][..., :-1], index["from_terms"]], 2)
        phi_w, phi_a = inputs[:, :width], inputs[:, width:hidden]
        linear = inputs[:, hidden:].reshape(m, heads, CHANNELS, -1)
        head = index["head"].view(m, heads, CHANNELS, -1)
        deep, table, design = index["deep"], index["table"], 1 + layout.arms
        s, plain = layout.representation, layout.features

        if recipe.dense:
            self.path[phi_w[..., :plain]] = self.path[deep] = recipe.hidden_decay
            self.path[head[:, :, 0]] = recipe.hidden_decay
            self.path[linear[:, :, 0, :plain]] = plain / 3
            self.path[linear[:, 1:, 0]] *= recipe.deviation
            self.path[head[:, 1:, 0]] *= recipe.deviation
        else:
            outgoing = torch.cat([head[:, :, 0, :s], deep], 1).mT
            bent, grown = width - layout.growth, width + layout.growth
            self.group(recipe.unit, recipe.unit_size, phi_w[:, :bent], outgoing[:, :bent])
            self.group(recipe.grow_unit, recipe.unit_size, phi_w[:, bent:], *outgoing[:, bent:grown].chunk(2, 1))
            self.group(recipe.side / 2, recipe.side_size, outgoing[:, grown:])
            self.group(recipe.unit, recipe.unit_size, deep, head[:, :, 0, s:].mT)
            self.group(recipe.column, recipe.cell_size, linear[:, :, 0, :plain])
            self.group(recipe.covariate, recipe.covariate_size, phi_w[..., :plain].mT, linear[:, :, 0, :plain].mT)
            self.group(recipe.cell, recipe.cell_size, linear[:, :, 0, :plain].reshape(m, -1, 1))
            self.decay[phi_w] = self.decay[deep] = 2 * recipe.decay
        self.group(1.5, 1.0, linear[:, :, 0, plain:].reshape(m, -1, 1))
        self.group(3.0, 1.0, phi_w[..., plain:].mT)
        # Spread, shape and point mass are pruned under every recipe: few covariates move them.
        for channel in range(1, CHANNELS):
            self.group(recipe.side, recipe.side_size, linear[:, :, channel].mT, head_size=True)
            self.group(recipe.side, recipe.side_size, head[:, :, channel].mT, head_size=True)
            self.decay[linear[:, 1:, channel]] = self.decay[head[:, 1:, channel]] = 30.0
        self.decay[phi_a], self.decay[index["e"]] = 10.0 + 2 * plain, 1.0

        atoms = len(network.support.atoms)
        self.centre[table] = network.plain_table()
        self.decay[table[:, atoms:, 0]] = recipe.shape
        self.decay[table[:, atoms:, 1:design]] = recipe.arm_shape
        self.relents[table[..., :design]] = 2.0  # a shape far from normal costs little more than one somewhat so
        self.decay[table[:, :atoms, 1:design]] = 0.1
        self.decay[table[..., design:]] = 50.0
        self.decay[table[:, :atoms, design:]] = 5.0
        self.decay[table[:, atoms:, design : design + 2]] = 300.0
        self.decay[table[:, atoms + network.components : atoms + 2 * network.components, design : design + 2]] = (
            30.0 * rows
        )
        self.decay[index["level"][:, 1, 1:]] = 5.0
        self.decay[index["level"][:, 2:]] = 10.0

        device = network.first.device
        late = slice(2, 3 if atoms else CHANNELS)
        self.shaping = (
            torch.cat([index["first"][:, hidden:].reshape(m, heads, CHANNELS, -1), head], 3)[:, :, late]
            .flatten()
            .to(device)
        )
        self.element = torch.cat([part.flatten() for part in self.members]).to(device)
        sizes = torch.cat([torch.full((len(part),), part.shape[1]) for part in self.members])
        self.owner = torch.repeat_interleave(sizes).to(device)
        self.cost, self.relative, self.absolute = torch.cat(self.facts, 1).to(device)
        self.decay, self.path, self.centre, self.relents = (
            v.to(device) for v in (self.decay, self.path, self.centre, self.relents)
        )
        self.rescale(1.0, 1.0)

    def group(self, cost: float, size: float, *parts: Tensor, head_size: bool = False) -> None:
        """One group for each member and each position on axis 1 of the parts."""
        joined = torch.cat(parts, 2).flatten(0, 1)
        self.members.append(joined)
        facts = torch.tensor([cost, 0.0, size] if head_size else [cost, size, 0.0])
        self.facts.append(facts[:, None].expand(-1, len(joined)))

    def rescale(self, noise: float, decay: float) -> None:
        """Set the residual spread, and the strength of the weight decay that held-out rows will judge."""
        self.size = (self.relative * noise + self.absolute) / self.rows**0.5
        self.quadratic = (self.decay + self.path * decay) / self.rows

    def add_gradient(self, gradient: Tensor, weights: Tensor, strength: float) -> None:
        chosen = weights.index_select(0, self.element)
        norm = torch.full_like(self.cost, 1e-12).index_add_(0, self.owner, chosen * chosen).sqrt_()
        pull = self.cost / (self.size + norm).mul_(norm)
        gradient.index_add_(0, self.element, chosen.mul_(pull.index_select(0, self.owner)), alpha=strength / self.rows)
        away = weights - self.centre
        gradient.addcdiv_(self.quadratic * away, (away * away).mul_(self.relents).add_(1))
