"""A model of late entry: the distribution of entry times, and each person's probability of surviving to entry.

The time of entry may differ by arm. A row stands for 1 / S(entry) people who would have entered with it (Wang, 1991),
and S is from a proportional hazards model that allows for late entry.
"""

from typing import NamedTuple

import numpy as np

from ccn_tasks.designs.responses.hazards import FARTHEST, Spells, baseline_hazard, ended, hazard_ratios
from ccn_tasks.model.features.rows import Rows

LEAST_CHANCE = 0.05  # floor on the probability of surviving to entry, which caps a row's weight
LOG_RATIOS = np.linspace(-FARTHEST, FARTHEST, 321)


class EntryModel(NamedTuple):
    """The distribution of entry times in each arm, and each row's probability of surviving to entry."""

    shares: np.ndarray  # (arms, periods): of the people at time 0, those whose follow-up would begin with each period
    chances: np.ndarray  # (arms, rows): the probability of surviving to entry, under each arm

    @classmethod
    def at_once(cls, arms: int, periods: int, rows: int) -> "EntryModel":
        """Return the model of a study with no late entry, in which everyone is followed from time 0."""
        return cls(np.tile(np.eye(1, periods), (arms, 1)), np.ones((arms, rows)))

    @classmethod
    def fit(cls, rows: Rows, events: Spells, periods: int) -> "EntryModel":
        """Fit the entry model to the rows' spells at risk of the event. A spell may start after the last period."""
        ratio = hazard_ratios(rows, events)
        hazard = baseline_hazard(rows, events, ratio, 1 + periods)
        lasted = np.exp(-hazard[rows.arm, events.start] * ratio)
        shares = ended(rows.arm, events.start, rows.weight / np.maximum(lasted, LEAST_CHANCE), hazard.shape)
        shares /= shares.sum(1, keepdims=True) + 1e-300
        # The chance depends on a row only through its ratio, so it is worked out on a grid.
        on_grid = (shares[..., None] * np.exp(-hazard[..., None] * np.exp(LOG_RATIOS))).sum(1)
        chances = np.stack([np.interp(np.log(ratio), LOG_RATIOS, each) for each in on_grid])
        return cls(shares[:, :periods], np.maximum(chances, LEAST_CHANCE))
