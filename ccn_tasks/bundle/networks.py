"""The torch networks' forward passes, as ONNX. Export checks each against its original."""

from typing import Any

import numpy as np
from torch import nn

from ccn_tasks.bundle.graph import Graph, Tensor
from ccn_tasks.model import terms
from ccn_tasks.model.network import CHANNELS, OVERHANG, Network, location_range, log_scale_range
from ccn_tasks.model.paper import GRID, PaperNetwork

Parts = tuple[Tensor, Tensor | None, Tensor | None]  # chance, location and scale, each (members, components, rows)


def monotone(g: Graph, network: Network, x: Tensor) -> list[Parts]:
    layout, support, k = network.layout, network.support, network.components
    w = {name: tensor.double().numpy() for name, tensor in network.state_dict().items()}
    members, arms, bent = layout.members, layout.arms, layout.width - layout.growth
    one = g.ones(x)
    inputs, ones = g.concatenate([x, one]), g.stack([one[0]] * members)[:, None]
    # The terms' standardisation is folded into the first layer. A term that members share is computed once.
    by_term = w["from_terms"] * w["moments"][1].mT
    first = np.concatenate([w["first"][..., :-1], w["first"][..., -1:] - by_term @ w["moments"][0]], 2)
    if layout.terms:
        factors, places = np.unique(w["factors"].reshape(5 * layout.order, -1), axis=1, return_inverse=True)
        first = np.concatenate([first, by_term @ np.eye(factors.shape[1])[places.reshape(members, -1)]], 2)
        inputs = g.concatenate([x, one, terms.evaluate(g, factors.reshape(5, layout.order, -1), x)])

    def layer(weights: np.ndarray) -> Tensor:
        return (g.single(weights.reshape(-1, weights.shape[2])) @ inputs).reshape((members, weights.shape[1], -1))

    def units(rows: Any) -> Tensor:
        return layer(first[:, rows])

    def own(heads: np.ndarray, arm: int) -> np.ndarray:
        stacked = heads.reshape(members, layout.heads, CHANNELS, heads.shape[-1])
        return stacked[:, 0] + (stacked[:, 1 + arm] if layout.per_arm else 0)

    # The prior leaves many units unused by every member, and those are left out.
    size = layout.representation
    deep_used = np.flatnonzero(w["head"][..., size:].any((0, 1)))
    used = np.count_nonzero(np.concatenate([w["head"][..., :size], w["deep"][:, deep_used]], 1), axis=(0, 1)) > 0
    used[bent : layout.width + layout.growth] = True
    used[layout.width + layout.growth :] = used[layout.width + layout.growth :].any()
    used[0] |= not used.any()
    parts = [(g.tanh if layout.bounded else g.elu)(units(np.flatnonzero(used[:bent])))] if used[:bent].any() else []
    if layout.growth:
        index = units(slice(bent, layout.width))
        parts += [g.exp(g.minimum(index, w["ceiling"])) - 1.0, index]
    if layout.adjusted and used[-1]:
        phi_a = g.elu(units(slice(layout.width, layout.hidden)))
        parts += [phi_a, _softmax(g, g.single(w["e"]) @ phi_a + w["e_bias"])]
    s = g.concatenate(parts, 1)

    table = network.centred_table().detach().double().numpy()
    # Channels that nothing reads are left out too. The location and the spread come first, and always stay.
    live = np.flatnonzero(table[..., 1 + arms :].any((0, 1)) | (np.arange(CHANNELS) < 2))
    found: list[Parts] = []
    for arm, design in enumerate(np.hstack([np.ones((arms, 1)), np.eye(arms)])[:, :, None]):
        read, head = s, own(w["head"], arm)[:, live][..., [*np.flatnonzero(used), *(size + deep_used)]]
        if len(deep_used):
            bias = w["deep_bias"] if layout.per_arm else w["deep_bias"] @ design
            read = g.concatenate([s, g.elu(g.single(w["deep"][:, deep_used][..., used]) @ s + bias[:, deep_used])], 1)
        linear = own(first[:, layout.hidden :], arm)
        linear[..., layout.features] += (w["level"] @ design)[..., 0]
        channels = layer(linear[:, live]) + g.single(head) @ read
        by_channel, level = table[..., 1 + arms + live], table[..., : 1 + arms] @ design
        logits, offsets, widths = (
            g.single(rows) @ g.concatenate([channels, ones], 1)
            for rows in np.split(np.concatenate([by_channel, level], 2), np.cumsum([len(support.atoms) + k, k]), 1)
        )
        if not k:
            found.append((_softmax(g, logits), None, None))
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
        found.append((_softmax(g, logits) if logits.shape[1] > 1 else ones, location, scale))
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
        e = _softmax(g, g.concatenate([zero, run(network.e, phi_a)])[None])[0]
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


def _softmax(g: Graph, logits: Tensor) -> Tensor:
    """Over axis 1. The Softmax operator would transpose to get there, at several times the cost."""
    odds = g.exp(g.clip(logits, -80.0, 80.0))
    return odds / g.sum(odds, 1)[:, None]
