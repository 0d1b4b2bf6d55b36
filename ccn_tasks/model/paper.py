"""The original architecture: a free-form g with a clipped critic, read off a grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ccn_tasks.model.training import Progress
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.rows import Rows
from ccn_tasks.settings import Settings

GRID, BATCH, PHI, CRITIC_STEPS, CLIP = 3000, 128, 25, 5, 0.01
FEW_ROWS = 2000  # the original has one schedule for IHDP's 672 rows, and another for EDU's thousands
STEPS, ALPHA, BETA = 20_000, 5e-4, 1e-5


@dataclass(frozen=True)
class PaperLayout:
    features: int
    arms: int
    adjusted: bool
    per_arm: bool


def paper_support(y: np.ndarray) -> Support:
    """The grid, from min y - 1 to max y + 1.

    The original takes the outcome as it is. One whose spread is far from the benchmarks' is rescaled to theirs.
    """
    scale = float(y.std() / np.clip(y.std(), 1, 50))
    centre = float(y.mean()) if abs(y.mean()) > 5 * y.std() else 0.0
    grid = np.linspace(y.min() - scale, y.max() + scale, GRID)
    return Support(centre, scale, atoms=tuple(grid.tolist()), body=False)


def _mlp(sizes: list[int], generator: torch.Generator) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)  # the stock initialiser draws from global state
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, -1 / math.sqrt(inputs), 1 / math.sqrt(inputs), generator)
        layers += [layer, nn.ELU()]
    return nn.Sequential(*layers[:-1])


class PaperNetwork(nn.Module):
    def __init__(self, layout: PaperLayout, support: Support, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.layout, self.support = layout, support
        generator = generator or torch.Generator()
        self.phi_w, self.phi_a = (_mlp([layout.features, 100, PHI], generator) for _ in range(2))
        self.e, self.critic = _mlp([PHI, layout.arms - 1], generator), _mlp([PHI, 50, layout.arms - 1], generator)
        width = (2 * PHI + layout.arms - 1 if layout.adjusted else layout.features) + layout.arms * (not layout.per_arm)
        count = layout.arms if layout.per_arm else 1
        self.g, self.f = (nn.ModuleList(_mlp([width + 1, 100, 80, 1], generator) for _ in range(count)) for _ in "gf")

    @property
    def grid(self) -> np.ndarray:
        return self.support.latent(np, np.array(self.support.atoms)).astype(np.float32)

    def represent(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """S, and the logits of the propensity."""
        if not self.layout.adjusted:
            return x, None
        phi_a = self.phi_a(x)
        logits = F.pad(self.e(phi_a), (1, 0))
        return torch.cat([self.phi_w(x), phi_a, logits.softmax(1)[:, 1:]], 1), logits

    def ask(self, networks: nn.ModuleList, arm: int, s: Tensor, value: Tensor) -> Tensor:
        """The output of an arm's g or f at `value`, which is z or q."""
        parts = [s, value[..., None]]
        if not self.layout.per_arm:
            parts.insert(1, torch.eye(self.layout.arms).to(s)[arm].expand(*s.shape[:-1], -1))
        return networks[arm * self.layout.per_arm](torch.cat(parts, -1))[..., 0]

    def forward(self, x: Tensor) -> Tensor:
        """The mass at each grid point, as (arms, points, rows). Sorting makes a CDF of a g that is not monotone."""
        grid, masses = torch.from_numpy(self.grid), []
        for s in self.represent(x)[0]:
            g = torch.stack([self.ask(self.g, a, s.expand(GRID, -1), grid) for a in range(self.layout.arms)]).sigmoid()
            masses.append(F.pad(F.pad(g.sort().values[:, :-1], (1, 0)), (0, 1), value=1.0).diff())
        return torch.stack(masses, 2)


def train_paper(
    rows: Rows, settings: Settings, generator: torch.Generator, device: torch.device, progress: Progress
) -> PaperNetwork:
    support = paper_support(rows.y)
    layout = PaperLayout(rows.x.shape[1], rows.arms, settings.method == "FCCN", settings.learner == "T")
    network = PaperNetwork(layout, support, generator).to(device)
    alpha = (ALPHA if settings.alpha is None else settings.alpha) * layout.adjusted
    beta = BETA if settings.beta is None else settings.beta
    x, y, weight = (
        torch.tensor(values, dtype=torch.float32, device=device)
        for values in (rows.x, support.latent(np, rows.y), rows.weight)
    )
    arm = torch.tensor(rows.arm, dtype=torch.long, device=device)
    indicator = F.one_hot(arm).float() * weight[:, None]
    indicator = indicator / indicator.mean(0)
    contrast = indicator[:, 1:] - indicator[:, :1]
    low, high = network.grid[[0, -1]].tolist()

    def draws() -> Iterator[Tensor]:
        while True:
            yield torch.randint(len(rows), (BATCH,), generator=generator).to(device)

    def wass_loss(phi_w: Tensor, batch: Tensor) -> Tensor:
        return (network.critic(phi_w) * contrast[batch]).mean(0).sum()

    phis = [*network.phi_w.parameters(), *network.phi_a.parameters(), *network.e.parameters()]
    main = [torch.optim.Adam(network.g.parameters(), 1e-4), torch.optim.RMSprop(phis, 1e-4)]
    critic, inverse = (
        torch.optim.RMSprop(network.critic.parameters(), 1e-3),
        torch.optim.Adam(network.f.parameters(), 1e-4),
    )
    fading = [main[1], critic] if len(rows) < FEW_ROWS else [critic]
    if len(rows) < FEW_ROWS:  # g starts near zero and the phis soon stop, which is all that holds off overfitting
        for name, parameter in network.g.named_parameters():
            if name.endswith("weight"):
                parameter.data.copy_(1e-3 * torch.randn(parameter.shape, generator=generator))
    source = draws()
    for _ in range(settings.steps or STEPS):
        for _ in range(CRITIC_STEPS if alpha else 0):
            batch = next(source)
            with torch.no_grad():
                phi_w = network.phi_w(x[batch])
            _descend([critic], -wass_loss(phi_w, batch))
            for parameter in network.critic.parameters():
                parameter.data.clamp_(-CLIP, CLIP)

        batch = next(source)
        s, logits = network.represent(x[batch])
        q = torch.rand(BATCH, generator=generator).to(device)
        loss = f_loss = s.new_zeros(())
        for a in range(rows.arms):
            own = (arm[batch] == a).nonzero()[:, 0]
            z = low + (high - low) * q[own]
            if settings.z == "learned":
                z = z + network.ask(network.f, a, s[own].detach(), q[own]) * (high - low)
                f_loss = f_loss + (q[own] - network.ask(network.g, a, s[own].detach(), z).sigmoid()).square().sum()
            g, below = network.ask(network.g, a, s[own], z.detach()), (y[batch[own]] < z).float()
            total = F.binary_cross_entropy_with_logits(g, below, weight[batch[own]], reduction="sum")
            loss = loss + total / max(len(own), 1)
        if logits is not None:
            loss = loss + beta * (F.cross_entropy(logits, arm[batch], reduction="none") * weight[batch]).mean()
            loss = loss + alpha * wass_loss(s[:, :PHI], batch)
        if settings.z == "learned":
            _descend([inverse], f_loss / BATCH)
        _descend(main, loss)
        for optimiser in fading:
            optimiser.param_groups[0]["lr"] *= 0.998 if len(rows) < FEW_ROWS else 0.999
        progress(1)
    return network.cpu()


def _descend(optimisers: list, loss: Tensor) -> None:
    """One step that updates these optimisers' parameters, and no others."""
    for optimiser in optimisers:
        optimiser.zero_grad()
    loss.backward(inputs=[parameter for optimiser in optimisers for parameter in optimiser.param_groups[0]["params"]])
    for optimiser in optimisers:
        optimiser.step()
