"""A trained model in torch, and its form on disk between the training and export stages."""

import io
import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.arms import Arms
from ccn_tasks.data.encoding import Encoder
from ccn_tasks.model.batches import inputs
from ccn_tasks.model.network import Layout, Network
from ccn_tasks.model.paper import PaperLayout, PaperNetwork
from ccn_tasks.model.threads import one_thread
from ccn_tasks.outcome.law import Law
from ccn_tasks.outcome.predictor import Cells, Members, Predictor, make_law
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.propensity import Propensity
from ccn_tasks.settings import Settings
from ccn_tasks.storage import atomic_file


@dataclass
class Fitted(Predictor):
    encoder: Encoder
    support: Support
    arms: Arms
    members: Members
    networks: list[Any]  # of `Network`, or one `PaperNetwork`
    propensity: Propensity
    settings: Settings
    study: dict[str, Any]
    teacher: "Fitted | None" = None

    def distilled_to(self, student: Network) -> "Fitted":
        members = Members([student.layout.recipe], [1.0], 1, self.members.arm_rows)
        return replace(self, members=members, networks=[student], teacher=self)

    def laws(self, cells: Cells) -> tuple[list[Law], np.ndarray]:
        x, clear = self.encoder.matrix(cells)
        return self.laws_of(x), clear & self.propensity.overlaps(NUMPY, self.propensity.predict(x).T)

    @torch.no_grad()
    def laws_of(self, x: np.ndarray) -> list[Law]:
        """Each arm's law, from encoded rows."""
        if self.settings.architecture == "paper":
            masses = self.networks[0](torch.from_numpy(x)).double().numpy()
            return [make_law(NUMPY, self.support, mass[None], None, None) for mass in masses]
        with one_thread():
            blocks = [[net(inputs(part)) for net in self.networks] for part in np.array_split(x, 1 + len(x) // 2048)]
        laws = []
        for arm in range(len(self.arms)):
            chance, location, scale = (
                torch.cat([torch.cat([net[arm][at] for net in block]) for block in blocks], 2).double().numpy()
                for at in range(3)
            )
            laws.append(make_law(NUMPY, self.support, chance / chance.sum(1, keepdims=True), location, scale))
        return laws

    def chances(self, covariates: pd.DataFrame) -> np.ndarray:
        """Each row's propensities, as (rows, arms)."""
        return self.propensity.predict(self.encoder.features(covariates))

    def save(self, path: Path, stamp: str) -> None:
        with atomic_file(path) as scratch:
            scratch.write_bytes(self.to_bytes(stamp=stamp))

    @classmethod
    def load(cls, path: Path) -> "Fitted":
        return cls.from_bytes(path.read_bytes())

    def to_bytes(self, **extra: str) -> bytes:
        """Arrays and JSON, with no pickle."""
        facts = {name: asdict(getattr(self.ensemble, name)) for name in ("support", "arms", "members", "settings")}
        networks = (self.teacher.networks if self.teacher else []) + self.networks
        layouts = [asdict(network.layout) for network in networks]
        text = json.dumps(facts | {"encoder": self.encoder.to_json(), "study": self.study, "layouts": layouts})
        arrays = {f"propensity.{name}": array for name, array in asdict(self.propensity).items()}
        for at, network in enumerate(networks):
            arrays |= {f"{at}.{name}": tensor.numpy() for name, tensor in network.state_dict().items()}
        np.savez(file := io.BytesIO(), facts=np.frombuffer(text.encode(), np.uint8), **arrays, **extra)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Fitted":
        with np.load(io.BytesIO(content)) as stored:
            facts = json.loads(stored["facts"].tobytes())
            support, settings = Support.from_json(facts["support"]), Settings(**facts["settings"])
            networks: list[Any] = [
                PaperNetwork(PaperLayout(**layout), support)
                if settings.architecture == "paper"
                else Network(Layout(**layout), support)
                for layout in facts["layouts"]
            ]
            for at, network in enumerate(networks):
                network.load_state_dict(
                    {name: torch.from_numpy(stored[f"{at}.{name}"]) for name in network.state_dict()}
                )
            propensity = Propensity(*(stored[f"propensity.{field.name}"] for field in fields(Propensity)))
        encoder, members = Encoder.from_json(facts["encoder"]), Members(**facts["members"])
        arms, count = Arms.from_json(facts["arms"]), len(members.recipes)
        ensemble = cls(encoder, support, arms, members, networks[:count], propensity, settings, facts["study"])
        return ensemble.distilled_to(networks[count]) if networks[count:] else ensemble
