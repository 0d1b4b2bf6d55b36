"""A network's layers as ONNX, from features to channels, less every unit and term that nothing reads."""

from functools import reduce
from operator import add

import numpy as np

from ccn_tasks.bundle.graph import Graph, Tensor
from ccn_tasks.model.network import CHANNELS, Network
from ccn_tasks.regression import terms


class Layers:
    """Weights and tensors have the members on their first axis."""

    def __init__(self, g: Graph, network: Network, x: Tensor) -> None:
        self.g, self.layout, self.x = g, network.layout, x
        self.w = w = {name: tensor.double().numpy() for name, tensor in network.state_dict().items()}
        self.plain, by_term = (part.detach().double().numpy() for part in network.first_layer())
        # A term that members share is computed once.
        factors, places = np.unique(w["factors"].reshape(5 * self.layout.order, -1), axis=1, return_inverse=True)
        self.factors = factors.reshape(5, self.layout.order, factors.shape[1])
        self.by_term = by_term @ np.eye(factors.shape[1])[places.reshape(self.layout.members, self.layout.terms)]
        self._terms: list[tuple[np.ndarray, Tensor]] = []  # `channels` finds which are used

    def channels(self, live: np.ndarray) -> list[Tensor]:
        """Each arm's, as (members, live channels, rows)."""
        g, w, layout = self.g, self.w, self.layout
        designs = np.vstack([np.ones(layout.arms), np.eye(layout.arms)])

        def by_arm(heads: np.ndarray) -> np.ndarray:
            stacked = heads.reshape(layout.members, layout.heads, CHANNELS, heads.shape[-1])[:, :, live]
            return np.einsum("mhci,ha->maci", stacked, designs[: layout.heads])

        plain, by_term, head = map(
            by_arm, (self.plain[:, layout.hidden :], self.by_term[:, layout.hidden :], w["head"])
        )
        plain[..., -1] += (w["level"][:, live] @ designs).mT
        head, from_deep = np.split(head, [layout.representation], 3)
        deep = np.flatnonzero(from_deep.any((0, 1, 2)))
        units = self._used_units(head.any((0, 1, 2)) | w["deep"][:, deep].any((0, 1)))
        self._terms = self._by_order(by_term.any((0, 1, 2)) | self.by_term[:, np.concatenate(units)].any((0, 1)))
        blocks = self._representation(*units)

        def read(weights: np.ndarray) -> list[Tensor]:
            return [g.single(weights[..., at]) @ block for at, block in blocks]

        # One product serves all arms, since each product has to read its inputs afresh.
        plain, by_term, head = (a.reshape(layout.members, layout.arms * len(live), -1) for a in (plain, by_term, head))
        every = reduce(add, read(head), self._affine(plain, by_term))
        found = [every[:, arm * len(live) : (arm + 1) * len(live)] for arm in range(layout.arms)]
        for arm in range(layout.arms if len(deep) else 0):
            bias = w["deep_bias"] if layout.per_arm else w["deep_bias"] @ designs[:, [arm]]
            second = g.elu(reduce(add, read(w["deep"][:, deep]), 0.0 * found[0][:, :1] + bias[:, deep]))
            found[arm] = found[arm] + g.single(from_deep[:, arm][..., deep]) @ second
        return found

    def _used_units(self, used: np.ndarray) -> list[np.ndarray]:
        """The first layer's units of each kind that lie behind the used parts of [phi_W, phi_A, e]."""
        layout = self.layout
        edges = [layout.bounded, layout.width - layout.growth, layout.width, layout.width + layout.growth]
        bounded, bent, grown, straight, assign = np.split(at := np.flatnonzero(used), at.searchsorted(edges))
        phi_a = np.arange(layout.width, layout.hidden) if len(assign) else assign
        return [bounded, bent, grown, straight - layout.growth, phi_a]

    def _by_order(self, used: np.ndarray) -> list[tuple[np.ndarray, Tensor]]:
        """The used terms with their positions, in groups that spare the short ones their padding."""
        real = (self.factors != np.array(terms.ONE)[:, None, None]).any(0)
        lengths = (real * np.arange(1, len(real) + 1)[:, None]).max(0, initial=1)
        groups = {length: np.flatnonzero(used & (lengths == length)) for length in np.unique(lengths[used])}
        return [(at, terms.evaluate(self.g, self.factors[:, :length, at], self.x)) for length, at in groups.items()]

    def _representation(self, *units: np.ndarray) -> list[tuple[np.ndarray, Tensor]]:
        """The used parts of [phi_W, phi_A, e], each with its positions there."""
        g, w, layout, blocks = self.g, self.w, self.layout, []
        bounded, bent, grown, straight, assign = units
        if len(bounded):
            blocks.append((bounded, g.tanh(self._units(bounded))))
        if len(bent):
            blocks.append((bent, g.elu(self._units(bent))))
        if len(grown):
            ceiling = w["ceiling"][:, grown - layout.width]
            blocks.append((grown, g.exp(g.minimum(self._units(grown), ceiling)) - 1.0))
        if len(straight):
            blocks.append((straight + layout.growth, self._units(straight)))
        if len(assign):
            phi_a = g.elu(self._units(assign))
            e = g.softmax(g.single(w["e"]) @ phi_a + w["e_bias"])
            blocks.append(
                (np.arange(layout.width + layout.growth, layout.representation), g.concatenate([phi_a, e], 1))
            )
        return blocks

    def _units(self, which: np.ndarray) -> Tensor:
        return self._affine(self.plain[:, which], self.by_term[:, which])

    def _affine(self, plain: np.ndarray, by_term: np.ndarray) -> Tensor:
        g, (members, outputs, _) = self.g, plain.shape
        plain, by_term = np.vstack(list(plain)), np.vstack(list(by_term))
        total = g.single(plain[:, :-1]) @ self.x + plain[:, -1:]
        for at, values in self._terms:
            if by_term[:, at].any():
                total = g.single(by_term[:, at]) @ values + total
        return total.reshape((members, outputs, -1))
