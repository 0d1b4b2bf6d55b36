"""Identification by randomisation: every row, or every cluster, had the same chances."""

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.covariates import Identification, even_propensities
from ccn_tasks.errors import listing, quote
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners


class Trial(Identification):
    """Identification by simple randomisation. The propensities are the arms' shares. Covariates only add precision."""

    name = "randomised"
    knows_propensities = True

    def assumption(self, sample: Sample) -> str:
        return f"the treatment was drawn at random, with the same chances for {_each_unit(sample)}"

    def propensity_learners(self, learners: Learners) -> Learners:
        return {CONSTANT: Constant()}

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        return even_propensities(sample)


class StratifiedTrial(Identification):
    """A trial whose propensities may depend on the covariates named in `allow`. They are fitted, as in any study."""

    name = "randomised"

    def assumption(self, sample: Sample) -> str:
        columns = listing(stratifying(sample))
        return f"the treatment was drawn at random for {_each_unit(sample)}, with chances that may follow {columns}"


def stratifying(sample: Sample) -> list[str]:
    """Return the names of a trial's stratifying covariates, which are those that the user listed in `allow`."""
    return [name for name in sample.roles.allow if name in sample.covariates]


def _each_unit(sample: Sample) -> str:
    return f"each {quote(sample.roles.cluster)}" if sample.roles.cluster else "each person"
