"""The torch networks' forward passes, as ONNX. Export checks each against its original."""

from typing import Any

import numpy as np
from torch import nn

from ccn_tasks.bundle.graph import Graph, Tensor
from ccn_tasks.bundle.layers import Layers
from ccn_tasks.model.network import CHANNELS, OVERHANG, Network, location_range, log_scale_range
from ccn_tasks.model.paper import GRID, PaperNetwork

Parts = tuple[Tensor, Tensor | None, Tensor | None]  # chance, location and scale, each (members, components, rows)


def monotone(g: Graph, network: Network, x: Tensor) -> list[Parts]:
    support, k, arms = network.support, network.components, network.layout.arms
    table = network.centred_table().detach().double().numpy()
    # Channels that nothing reads are left out. The location and the spread come first, and always stay.
    live = np.flatnonzero(table[..., 1 + arms :].any((0, 1)) | (np.arange(CHANNELS) < 2))
    ones = g.stack([g.ones(x)[0]] * len(table))[:, None]
    found: list[Parts] = []
    for arm, channels in enumerate(Layers(g, network, x).channels(live)):
        rows = np.concatenate([table[..., 1 + arms + live], table[..., :1] + table[..., 1 + arm, None]], 2)
        logits, offsets, widths = (
            g.single(part) @ g.concatenate([channels, ones], 1)
            for part in np.split(rows, np.cumsum([len(support.atoms) + k, k]), 1)
        )
        if not k:
            found.append((g.softmax(logits), None, None))
            continue
        least, most = log_scale_range(support)
        scale = g.exp(g.clip(widths, least, most))
        location = channels[:, :1]
        if k > 1:
            location = location + g.exp(g.clip(channels[:, 1:2], least, most)) * offsets
        low, high = location_range(support)
        if low is not None:
            location = g.maximum(location, low - OVERHANG * scale)
        if high is not None:
            location = g.minimum(location, high + OVERHANG * scale)
        found.append((g.softmax(logits) if logits.shape[1] > 1 else ones, location, scale))
    return found


def paper(g: Graph, network: PaperNetwork, x: Tensor) -> list[Parts]:
    layout = network.layout

    def run(layers: Any, values: Tensor) -> Tensor:
        for layer in layers:
            if isinstance(layer, nn.Linear):
                values = g.single(layer.weight.detach().numpy()) @ values + layer.bias.detach().numpy()[:, None]
            else:
                values = g.elu(values)
        return values

    s, zero = x, g.ones(x) - 1.0
    if layout.adjusted:
        phi_a = run(network.phi_a, x)
        e = g.softmax(g.concatenate([zero, run(network.e, phi_a)])[None])[0]
        s = g.concatenate([run(network.phi_w, x), phi_a, e[1:]])
    found: list[Parts] = []
    for arm in range(layout.arms):
        layers: Any = network.g[arm * layout.per_arm]
        entry, rest = layers[0], layers[1:]
        weights, bias = entry.weight.detach().numpy(), entry.bias.detach().numpy()
        bias = bias if layout.per_arm else bias + weights[:, s.shape[0] + arm]
        hidden = (g.single(weights[:, : s.shape[0]]) @ s)[None] + (network.grid[:, None] * weights[:, -1] + bias)[
            ..., None
        ]
        cdf = g.sort(g.sigmoid(run(rest, hidden)).reshape((GRID, -1)))[: GRID - 1]
        found.append(((g.concatenate([cdf, zero + 1.0]) - g.concatenate([zero, cdf]))[None], None, None))
    return found
