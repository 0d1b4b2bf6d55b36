"""A single network that may read every term and unit of an ensemble, and reads as few of them as it can."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.model.layers import Dense
from ccn_tasks.model.mixtures import body_moments
from ccn_tasks.model.monotone import Monotone
from ccn_tasks.model.network import G, Given, Network, PhiW, Table
from ccn_tasks.model.tensors import TORCH, joined, tensor
from ccn_tasks.regression.selection import choose

CHANNEL_UNITS = (0.7, 2.0, 2.5)  # beside the noise for the location: an error of one costs about half a nat
IDLE = 1e-4  # Adam leaves a pruned weight jittering below this


class Student:
    """Its channels are linear in its inputs: a constant, the features, the terms and the units."""

    def __init__(self, ensemble: Monotone, weights: np.ndarray) -> None:
        self.ensemble = ensemble
        self.weights = weights
        networks = ensemble.networks
        self.terms = max((network.terms for network in networks), key=len)  # only one recipe has any
        self.features = networks[0].g.slopes.shape[3] - len(networks[0].terms)
        self.phi_w = _all_units(networks, self.features + len(self.terms))
        self.size = self.features + len(self.terms) + (self.phi_w.units.weight.shape[1] if self.phi_w else 0)

    def choose(self, x: Tensor, arms: list[Given], noise: float, allowed: float) -> tuple[G, Tensor]:
        """A g by least squares, and the orthonormal basis of the chosen inputs that it reads."""
        wanted, table = self._heads(x, arms)
        inputs = self.terms(TORCH, x)
        units = [self.phi_w(TORCH, inputs)[0]] if self.phi_w else []
        values = torch.cat([torch.ones_like(x[:1]), inputs, *units]).double().numpy()
        scale = np.array([noise, *CHANNEL_UNITS])[: wanted.shape[1], None]
        targets = (wanted / scale).reshape(-1, x.shape[1])
        self._chosen, self._whiten = choose(values, targets, 1 + self.features, allowed)
        basis = self._whiten @ values[self._chosen]
        slopes = (wanted @ basis.T / x.shape[1])[None]
        level = np.zeros((1, wanted.shape[1], len(wanted)))
        return G(slopes, slopes[..., :0], level, None, table), torch.from_numpy(basis)

    def units(self, noise: float, g: G) -> np.ndarray:
        """For each of that g's weights, a change that costs about as much as any other's. Zeros stay zero."""
        found = (g.vector() != 0).astype(float)
        found[g.positions().slopes] *= np.array([noise, *CHANNEL_UNITS])[: g.slopes.shape[2], None]
        return found

    def network(self, g: G) -> Network:
        """With a g from `choose`, and only the terms and units that it needs."""
        inputs = self.features + len(self.terms)
        outputs = self.size - inputs + (self.phi_w.ceiling.shape[1] if self.phi_w else 0)
        full = np.zeros((*g.slopes.shape[:3], 1 + inputs + outputs), np.float32)
        full[..., self._chosen] = g.slopes @ self._whiten
        level, slopes, readout = np.split(full, [1, 1 + inputs], 3)
        phi_w, readout = _read_units(self.phi_w, readout) if self.phi_w else (None, readout)
        read = np.array(slopes.any((0, 1, 2)) | (phi_w.units.weight.any((0, 1)) if phi_w else False))
        read[: self.features] = True
        if phi_w:
            phi_w = replace(phi_w, units=replace(phi_w.units, weight=phi_w.units.weight[..., read]))
        g = G(slopes[..., read], readout, level[..., 0].mT.copy(), None, g.table)
        return Network(self.terms[read[self.features :]], None, phi_w, g, None)

    def _heads(self, x: Tensor, arms: list[Given]) -> tuple[np.ndarray, Table | None]:
        """The ensemble's average heads, as (1 + arms, channels, rows), and its average table."""
        networks, weights, table = self.ensemble.networks, self.weights, None
        if self.ensemble.calibration.normal:
            folds = len(networks[0].g.level)
            by_arm = zip(*(network.laws(TORCH, self.ensemble.family, x, arms) for network in networks), strict=True)
            moments = [body_moments(joined(laws, 0).pooled(np.repeat(weights, folds) / folds)) for laws in by_arm]
            own = torch.cat([torch.cat([mean, variance.log() / 2], 1) for mean, variance in moments])
            heads = torch.cat([torch.zeros_like(own[:1]), own])
        else:
            every = [n.heads(TORCH, n.inputs(TORCH, x)) + tensor(n.g.level.mT[..., None]) for n in networks]
            heads = torch.stack(
                [float(weight) * each.mean(0) for weight, each in zip(weights, every, strict=True)]
            ).sum(0)
            if tables := [n.g.table.map(lambda weight: weight.mean(0, keepdims=True)) for n in networks if n.g.table]:
                table = tables[0].holding(weights @ np.stack([each.vector() for each in tables]))
        # What all arms add belongs to the shared head. On a baseline it cancels.
        common = heads[1:].mean(0)
        heads[1:] -= common
        heads[0] += common * (arms[0].base is None)
        return heads.double().numpy(), table


def _all_units(networks: tuple[Network, ...], inputs: int) -> PhiW | None:
    """Every member's units as one member's, on the features and the terms as they are before any standardising."""
    bounded, bent, indices, ceilings = (list[np.ndarray]() for _ in range(4))
    for network in networks:
        if (phi_w := network.phi_w) is None:
            continue
        weight, bias = phi_w.units.weight * (np.abs(phi_w.units.weight) > IDLE), phi_w.units.bias
        if network.scaling is not None:
            weight = weight * network.scaling[1].T
            bias = bias - weight @ network.scaling[0]
        rows = np.concatenate([np.pad(weight, ((0, 0), (0, 0), (0, inputs - weight.shape[2]))), bias], 2)
        for kind, own in zip(
            (bounded, bent, indices), np.split(rows, np.cumsum([phi_w.bounded, phi_w.bent]), 1), strict=True
        ):
            kind += [*own.reshape(-1, inputs + 1)]
        ceilings += [*phi_w.ceiling.ravel()]
    if not (units := np.array([bounded + bent + indices], np.float32)).size:
        return None
    return PhiW(Dense(units[..., :-1], units[..., -1:]), len(bounded), len(bent), np.array(ceilings).reshape(1, -1, 1))


def _read_units(phi_w: PhiW, readout: np.ndarray) -> tuple[PhiW | None, np.ndarray]:
    """Only the units that the readout reads."""
    indices, read = phi_w.ceiling.shape[1], readout.any((0, 1, 2))
    bounded, bent, grown, straight = np.split(read, np.cumsum([phi_w.bounded, phi_w.bent, indices]))
    units = np.concatenate([bounded, bent, grown | straight])
    kept = PhiW(
        phi_w.units.map(lambda w: w[:, units]), int(bounded.sum()), int(bent.sum()), phi_w.ceiling[:, grown | straight]
    )
    return kept if units.any() else None, readout[..., np.append(units, grown | straight)]
