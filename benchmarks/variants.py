"""Our model: the default, the paper's, and the default less one part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from ccn_tasks import CCN, FCCN
from ccn_tasks.model.ensemble import RECIPES

OURS = "fccn"
SETTINGS = {OURS: FCCN(), "paper": FCCN(architecture="paper"), "ccn": CCN(), "no Wass-loss": FCCN(alpha=0.0)}
PATCHES = {
    "no baseline": {"model.default.WIDE_ROWS": np.inf, "model.default.LEAST_WIDE_ROWS": np.inf},
    "no level scores": {"regression.levels.SIGNIFICANT": np.inf},
    "no terms in e": {"regression.propensity.ROWS_PER_TERM": np.inf},
    "no exponential unit": {"model.ensemble.RECIPES": (replace(RECIPES[0], indices=0), *RECIPES[1:])},
    **{
        f"no {recipe.name} recipe": {"model.ensemble.RECIPES": tuple(other for other in RECIPES if other != recipe)}
        for recipe in RECIPES
    },
    "no restart of the mixture": {"model.training.RESHAPING": ()},
    "no flattening of effects": {"model.stacking.VARIATIONS": (1.0,)},
    "no calibration of widths": {"model.calibration.LOG_FACTORS": np.zeros(1)},
    "no doubly robust step": {"model.targeting.MOST": 0.0},
}


@contextmanager
def variant(name: str) -> Iterator[CCN]:
    with ExitStack() as stack:
        for target, value in PATCHES.get(name, {}).items():
            stack.enter_context(patch(f"ccn_tasks.{target}", value))
        yield SETTINGS[OURS if name in PATCHES else name]
