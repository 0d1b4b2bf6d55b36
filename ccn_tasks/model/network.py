"""The default architecture: a g that is monotone by construction, for a whole ensemble at once.

Tensors are (members, features, rows). The network maps x to four channels per arm: location, log spread, shape
and point mass. A table turns the channels into a mixture of normals with point masses, and g is its CDF.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccn_tasks.outcome.support import Support

CHANNELS, COMPONENTS, ASSIGN, CRITIC = 4, 4, 4, 4
OVERHANG = 2.0  # how many standard deviations a component's centre may lie beyond a bound


@dataclass(frozen=True)
class Layout:
    """The sizes of a network."""

    recipe: str
    members: int
    features: int
    arms: int
    width: int  # the units of phi_W
    growth: int  # of those, the last give an index and its exponential, for effects that add or multiply
    deep: int
    adjusted: bool  # FCCN
    per_arm: bool  # the T-learner
    terms: int = 0
    order: int = 1
    bounded: int = 0  # the first units of phi_W, which have tanh in place of ELU, and so level off far from the rows
    components: int = COMPONENTS

    @property
    def hidden(self) -> int:
        return self.width + ASSIGN * self.adjusted

    @property
    def heads(self) -> int:
        return 1 + self.arms * self.per_arm

    @property
    def representation(self) -> int:
        return self.hidden + self.growth + self.arms * self.adjusted


class Mixture(NamedTuple):
    """`chance` covers the atoms and then the components; `location` and `scale` the components alone."""

    chance: Tensor
    location: Tensor
    scale: Tensor


class Features(NamedTuple):
    """What is computed once for all arms. `s` is the representation [phi_W, phi_A, e]."""

    phi_w: Tensor
    logits: Tensor | None
    s: Tensor
    linear: Tensor


class Network(nn.Module):
    ceiling: Tensor
    factors: Tensor
    moments: Tensor
    designs: Tensor
    offset_rows: Tensor

    def __init__(self, layout: Layout, support: Support, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.layout, self.support = layout, support
        self.components = layout.components * support.body
        generator = generator or torch.Generator()

        def weights(outputs: int, inputs: int, gain: float) -> nn.Parameter:
            draws = torch.randn(layout.members, outputs, inputs, generator=generator)
            return nn.Parameter(draws * gain / math.sqrt(max(inputs, 1)))

        outputs, design = layout.heads * CHANNELS, 1 + layout.arms
        # One product gives phi_W, phi_A and a linear path to the channels. The last input is a constant.
        self.first = weights(layout.hidden + outputs, layout.features + 1, 0.3)
        self.first.data[:, layout.hidden :] = 0
        self.from_terms = weights(layout.hidden + outputs, layout.terms, 0)
        self.e = weights(layout.arms * layout.adjusted, ASSIGN, 1)
        self.e_bias = weights(layout.arms * layout.adjusted, 1, 0)
        self.deep = weights(layout.deep, layout.representation, 0.3)
        self.deep_bias = weights(layout.deep, 1 if layout.per_arm else design, 0.3)
        self.head = weights(outputs, layout.representation + layout.deep, 0.1)
        self.head.data.view(layout.members, layout.heads, CHANNELS, -1)[:, :, 1:] = 0
        self.level = weights(CHANNELS, design, 0)
        self.table = nn.Parameter(self.plain_table().repeat(layout.members, 1, 1))
        self.critic = weights(CRITIC * layout.adjusted, layout.width + layout.growth, 1)
        self.critic_bias = weights(CRITIC * layout.adjusted, 1, 0.3)
        atoms, k = len(support.atoms), self.components
        self.register_buffer("offset_rows", F.pad(torch.ones(k, 1), (0, 0, atoms + k, k)), persistent=False)
        designs = torch.cat([torch.ones(1, layout.arms), torch.eye(layout.arms), torch.zeros(CHANNELS, layout.arms)])
        self.register_buffer("designs", designs, persistent=False)
        self.register_buffer("ceiling", torch.full((layout.members, layout.growth, 1), 7.0))
        self.register_buffer("factors", torch.zeros(5, layout.order, layout.members, layout.terms))
        self.register_buffer("moments", torch.zeros(2, layout.members, layout.terms, 1))

    def plain_table(self) -> Tensor:
        """The table for near-normal noise.

        Rows: the logits of atoms and components, then the components' offsets, then their log widths.
        Columns: the design, then the channels.
        """
        atoms, k, design = len(self.support.atoms), self.components, 1 + self.layout.arms
        table = torch.zeros(atoms + 3 * k, design + CHANNELS)
        if k:
            ramp = torch.linspace(-1, 1, k)
            table[atoms + k : atoms + 2 * k, 0] = 0.6 * ramp
            table[atoms + 2 * k :, 0] = -0.1
            table[atoms + 2 * k :, design + 1] = 1
            table[atoms : atoms + k, design + 2] = ramp
            table[:atoms, design + 3] = torch.linspace(1, -1, atoms)
        else:
            table[:, design] = torch.linspace(-1, 1, atoms)
            table[:, design + 2] = torch.linspace(-1, 1, atoms).square()
        return table

    def embed(self, x: Tensor) -> Tensor | None:
        """The standardised terms of each member, for x of shape (features + 1, rows)."""
        if not self.layout.terms:
            return None
        column, slope, shift, low, high = self.factors
        factors = torch.addcmul(shift[..., None], slope[..., None], x[column.long()])
        return (factors.clamp(low[..., None], high[..., None]).prod(0) - self.moments[0]) * self.moments[1]

    def first_layer(self) -> tuple[Tensor, Tensor]:
        """The first layer's weights on x, and on the terms as they are before standardising."""
        by_term = self.from_terms * self.moments[1].mT
        return self.first - F.pad(by_term @ self.moments[0], (self.layout.features, 0)), by_term

    def represent(self, x: Tensor, terms: Tensor | None = None) -> Features:
        """`terms` may hold what `embed` gave for this x."""
        layout, terms = self.layout, self.embed(x) if terms is None else terms
        first = (self.first.flatten(0, 1) @ x).view(layout.members, -1, x.shape[1])
        if terms is not None:
            first = torch.baddbmm(first, self.from_terms, terms)
        edges = [layout.bounded, layout.width - layout.growth, layout.width, layout.hidden, first.shape[1]]
        bounded, bent, grown, assign, linear = first.split([b - a for a, b in pairwise([0, *edges])], 1)
        phi_w = torch.cat([bounded.tanh(), F.elu(bent), torch.minimum(grown, self.ceiling).exp() - 1, grown], 1)
        if not layout.adjusted:
            return Features(phi_w, None, phi_w, linear)
        phi_a = F.elu(assign)
        logits = torch.baddbmm(self.e_bias, self.e, phi_a).log_softmax(1)
        # Only the Assign-loss shapes phi_A. Otherwise g would use it as a way round the prior on phi_W.
        return Features(phi_w, logits, torch.cat([phi_w, phi_a.detach(), logits.detach().exp()], 1), linear)

    def channels(self, features: Features, design: Tensor) -> Tensor:
        layout = self.layout
        bias = self.deep_bias if layout.per_arm else self.deep_bias @ design
        deep = F.elu(torch.baddbmm(bias, self.deep, features.s))
        heads = torch.baddbmm(features.linear, self.head, torch.cat([features.s, deep], 1))
        if layout.per_arm:
            heads = (heads.view(layout.members, layout.heads, CHANNELS, -1) * design[:, None]).sum(1)
        return torch.baddbmm(heads, self.level, design.expand(layout.members, -1, -1))

    def centred_table(self) -> Tensor:
        """The table, with each arm's offsets averaging zero, so that a change of spread does not move the mean."""
        if not self.components:
            return self.table
        bases = (self.table[:, len(self.support.atoms) :] @ self.designs).unflatten(1, (3, -1))
        centres = (bases[:, 0].softmax(1) * bases[:, 1]).sum(1, keepdim=True)
        return torch.addcmul(self.table, self.offset_rows, F.pad(centres, (1, CHANNELS)), value=-1)

    def mixture(self, channels: Tensor, design: Tensor) -> Mixture:
        support, k = self.support, self.components
        rows = self.centred_table() @ torch.cat([design.expand(len(channels), -1, -1), channels], 1)
        logits, offsets, widths = rows.split([len(support.atoms) + k, k, k], 1)
        centre, spread, _ = channels.split([1, 1, 2], 1)
        least, most = log_scale_range(support)
        scale = widths.clamp(least, most).exp()
        location = torch.addcmul(centre, spread.clamp(least, most).exp(), offsets)
        low, high = location_range(support)
        if low is not None:
            location = torch.maximum(location, low - OVERHANG * scale)
        if high is not None:
            location = torch.minimum(location, high + OVERHANG * scale)
        return Mixture(logits.softmax(1), location, scale)

    @torch.no_grad()
    def flatten_effects(self, kept: float, shares: Tensor) -> None:
        """Scale how the arms' locations and point masses differ with x, about the average arm."""
        layout = self.layout
        for weights in (self.first[:, layout.hidden :], self.from_terms[:, layout.hidden :], self.head):
            own = weights.unflatten(1, (layout.heads, CHANNELS))[:, 1:, ::3]
            own -= (1 - kept) * (own - (own * shares[:, None, None]).sum(1, keepdim=True))

    @torch.no_grad()
    def stretch(self, factors: Tensor) -> None:
        """Widen each arm's body by a factor, about its centre."""
        atoms, k, arms = len(self.support.atoms), self.components, slice(1, 1 + self.layout.arms)
        offsets = self.table[:, atoms + k : atoms + 2 * k]
        offsets[..., arms] += (factors - 1) * (offsets @ self.designs)
        self.table[:, atoms + 2 * k :, arms] += factors.log()

    @torch.no_grad()
    def shift(self, by_arm: Tensor, by_channel: Tensor) -> None:
        """Add to the location: a constant for each arm, and a multiple of each channel."""
        for weights in (self.first[:, self.layout.hidden :], self.from_terms[:, self.layout.hidden :], self.head):
            heads = weights.unflatten(1, (self.layout.heads, CHANNELS))
            heads[:, :, :1] += by_channel[:, None] @ heads
        self.level[:, :1] += by_channel @ self.level + F.pad(by_arm, (1, 0))

    @torch.no_grad()
    def widen(self, by_arm: Tensor, by_channel: Tensor) -> None:
        """Add to each component's log width: a constant for each arm, and a multiple of each channel."""
        widths, design = self.table[:, -self.components :], 1 + self.layout.arms
        widths[..., 1:design] += by_arm
        widths[..., design:] += by_channel

    def with_one_normal(self) -> "Network":
        """A copy whose noise is a single normal at the location, with a log width of zero."""
        single = Network(replace(self.layout, components=1), self.support)
        single.load_state_dict(self.state_dict() | {"table": torch.zeros_like(single.table)})
        return single

    def forward(self, x: Tensor) -> list[Mixture]:
        """Every arm's mixture."""
        features = self.represent(x)
        return [self.mixture(self.channels(features, design), design) for design in self.arm_designs(x.shape[1])]

    def arm_designs(self, rows: int) -> Tensor:
        """For each arm, the design that puts this many rows in it."""
        return self.designs[:-CHANNELS].T[:, :, None].expand(-1, -1, rows)


def log_scale_range(support: Support) -> tuple[float, float]:
    """Limits on a component's log scale, which keep truncation and lognormal means within single precision."""
    low, high = support.limits
    most = 2.5 / support.scale if support.log else 1e3
    return -7.0, math.log(most if low is None or high is None else min(most, 2 * (high - low)))


def location_range(support: Support) -> tuple[float | None, float | None]:
    low, high = support.limits
    return low, 30 / support.scale if support.log and high is None else high
