"""Training the distribution network g on censored times. `GTraining` itself handles exactly observed outcomes.

A time that is censored at c has the label (g(z, x) - g(c, x)) / (1 - g(c, x)) past c, as in the E-step of EM.
Where follow-up began late, the loss is of g given that no event came between the start time and the row's own entry.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ccn_tasks.designs.responses.censored import Censored
from ccn_tasks.designs.responses.late_entry import LateEntry
from ccn_tasks.designs.responses.observed import Response
from ccn_tasks.designs.responses.truncation import without_truncation
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.nn import losses
from ccn_tasks.model.nn.g import CENTRE, FIRST_PART, SPREAD, G
from ccn_tasks.model.nn.losses import SURE, Probes, cdf_at, probes_at
from ccn_tasks.model.nn.mixtures import COMPONENTS
from ccn_tasks.model.nn.training import RATE, GTraining, WarmStart
from ccn_tasks.model.normal_mixture import NormalMixture
from ccn_tasks.outcome.law import Law


class CensoredTraining(GTraining):
    """Training of g on right-censored times. The mixture's last component is the cured, who never have the event."""

    def g_loss(self, law: Law, batch: Tensor, rng: np.random.Generator) -> Tensor:
        # Past the horizon, probes would steer the law by noise. All count alike, or the cured, who may be nearly
        # everyone, would leave too little weight on when the events come.
        probes = losses.draw_probes(law, rng, float(self.latent(np.array(self.horizon))), even=1.0)
        labels = censored_labels(law, probes, self.latent_y[batch], self._censored[batch])
        return losses.g_loss(self._cdf(law, probes, batch), probes, labels)

    def untrained(self, rng: np.random.Generator) -> G:
        start = super().untrained(rng)
        start.slopes[self._cure, 0] = 0.7  # a later mean starts out with better odds of a cure
        return start

    def warm_start(self) -> WarmStart:
        rows = self._representative()
        assert rows.censored is not None
        seen = np.isnan(rows.censored)
        body, residual, weight = self.residuals(replace(rows, y=np.where(seen, rows.y, rows.censored)))
        mixture = NormalMixture.spread_over(residual, seen[body])
        mixture = mixture.refitted(residual, weight, steps=150, prior_rows=3.0, seen=seen[body])  # EM is slow here
        centre = float(np.median(mixture.centre))  # the mean would be drawn to the cured
        return WarmStart(mixture, centre, np.zeros((3 * COMPONENTS, rows.arms)))

    def speed_and_precision(self, start: G) -> tuple[np.ndarray, np.ndarray]:
        """Return each weight's learning rate and prior precision, with most frozen, as censored times say little.

        The arm and the predicted mean move the distribution mostly through the odds of a cure. The stacked predictions
        of shape move only the spread, since the ranks of imputed times would mislead those odds.
        """
        speed, precision = super().speed_and_precision(start)
        at = start.positions()
        cure = self._cure
        offsets = slice(cure + 1, cure + 1 + COMPONENTS)
        for weights in (
            at.slopes[:, 2:],
            at.slopes[FIRST_PART:, 1],
            at.slopes[offsets.start :],
            at.phi_w.weight,
            at.readout,
            at.own_slopes,
        ):
            speed[weights] = 0
        for weights in (at.slopes[cure, [0, -2, -1]], at.level[cure]):  # the mean, its two bends, and each arm
            speed[weights] = RATE
            precision[weights] = 1.0
        for weights in (at.slopes[CENTRE], at.level[CENTRE], at.level[offsets]):
            speed[weights] /= 4  # the events fill little of the latent scale
        speed[at.own_slopes[:, SPREAD, self.shape_inputs]] = RATE
        precision[at.slopes[CENTRE, 0]] = precision[at.level[:, 0]] = 1.0
        return speed, precision

    def _cdf(self, law: Law, probes: Probes, batch: Tensor) -> Tensor:
        return cdf_at(law, probes)

    def _representative(self) -> Rows:
        return self.rows

    @property
    def _cure(self) -> int:
        """Return the position, among g's outputs, of the log odds of a cure."""
        return FIRST_PART + self.family.atoms + COMPONENTS - 1

    @cached_property
    def _censored(self) -> Tensor:
        assert self.rows.censored is not None
        return self.latent(self.rows.censored)


class LateEntryTraining(CensoredTraining):
    """Training of g on censored times with late entry, with the loss conditional on survival to each row's entry."""

    def _cdf(self, law: Law, probes: Probes, batch: Tensor) -> Tensor:
        return truncated_cdf(law, probes, self._unseen[:, batch])

    def _representative(self) -> Rows:
        return without_truncation(self.rows)

    @cached_property
    def _unseen(self) -> Tensor:
        entry = self.rows.entry
        assert entry is not None
        return self.latent(np.stack([np.full(len(entry), entry.min()), entry]))


def g_training_for(response: Response) -> type[GTraining]:
    """Return the class that trains the distribution network g for this kind of response."""
    if isinstance(response, LateEntry):
        return LateEntryTraining
    return CensoredTraining if isinstance(response, Censored) else GTraining


@torch.no_grad()
def censored_labels(law: Law, probes: Probes, y: Tensor, censored: Tensor) -> Tensor:
    """Return g-loss labels: whether y is below each probe, or for a censored row the `law`'s probability of that.

    `censored` holds each row's censoring time, and NaN for a row whose event was observed.
    """
    before = cdf_at(law, probes_at(law.support, censored.nan_to_num()[None, None], probes.weight))
    chance = (cdf_at(law, probes) - before) / (1 - before).clamp(min=SURE)
    return torch.where(censored.isnan(), probes.labels(y), chance.clamp(0, 1))


def truncated_cdf(law: Law, probes: Probes, unseen: Tensor) -> Tensor:
    """Return the CDF at the probes, given no event between the two latent times in `unseen`, which is (2, rows)."""
    g = cdf_at(law, probes)
    first, own = cdf_at(law, probes_at(law.support, unseen[None], probes.weight)).split(1, 1)
    return (g + first - g.clamp(first, own)) / (1 + first - own).clamp(min=SURE)
