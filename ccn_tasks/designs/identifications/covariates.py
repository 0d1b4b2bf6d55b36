"""Identification by covariates: rows that share them had the same chances. Other identifications override this."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.weighting import Weighting
from ccn_tasks.designs.nuisances import Nuisances
from ccn_tasks.designs.responses.observed import Target
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.stacks.propensity import POOR, SUREST, THIN, least_chance
from ccn_tasks.model.stacks.stacking import Learners

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted


class Identification:
    """What the reading, the fit and the evaluation need to know of why the arms can be compared.

    Propensities are (arms, rows). `fitted` ones are the model's, which read the covariates alone.
    """

    name = "observational"  # as `--design` and the results call it
    knows_propensities = False  # whether they are those of the assignment itself, and not estimates
    cancels_levels = False  # whether what a cluster adds to all its outcomes drops out

    # Reading

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        """The rows that can be compared, with whatever makes them comparable. `nuisances` are of the same rows."""
        return sample

    def after_dropout(self, sample: Sample, assigned: Sample) -> Sample | None:
        """With other weights, if the `assigned` rows that lack an outcome leave further rows of no use."""
        return None

    def assumption(self, sample: Sample) -> str:
        """What makes the answers causal, as a clause."""
        return "the covariates hold everything that affected both the treatment and the outcome"

    # The fit

    def for_fit(self, sample: Sample) -> Sample:
        """The rows to train on, with any covariates that the design adds."""
        return sample

    def regressed(self, target: Target, sample: Sample, order: np.ndarray) -> np.ndarray:
        """What the stacks regress. `order` has each of the target's rows' position in the sample."""
        return target.regressed

    def completed(self, model: "Fitted", sample: Sample) -> "Fitted":
        """The model that was trained on `for_fit`, with anything that it needs of the whole sample."""
        return model

    def propensity_learners(self, learners: Learners) -> Learners:
        """Those that e is stacked from."""
        return learners

    def balanced(self, rows: Rows, fitted: np.ndarray, sample: Sample, order: np.ndarray) -> Rows:
        """Weighted so that the arm depends on the covariates alone. `order` has each row's position in the sample."""
        return rows

    def strata(self, sample: Sample) -> list[np.ndarray]:
        """Each row's stratum, for each kind of stratum whose levels are to be cancelled."""
        return []

    # The evaluation

    def can_cross_fit(self, sample: Sample) -> bool:
        """Whether a policy can be learned and valued. If not, an evaluation has only the `own_estimates`."""
        return True

    def own_estimates(self, sample: Sample) -> dict[str, Any]:
        """The keys of metrics.json that this design estimates in its own way."""
        return {}

    def treated(self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For an effect on the treated: each row's chance of each arm, and its weight among that arm's rows."""
        return propensities, 1.0 * sample.given

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Each row's chance of each arm, given all that the design knows."""
        return fitted

    def plain_propensities(self, sample: Sample) -> np.ndarray:
        """The same with no covariates, as the design's textbook estimator takes them."""
        return self.propensities(sample, even_propensities(sample))

    def weighting(self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray) -> Weighting:
        """How the rows' residuals correct the model."""
        inverse = self.inverse_weights(sample, propensities)
        return Weighting(treatment_for(sample.roles).mean_weights(sample, inverse), inverse)

    def comparable_weights(self, sample: Sample, fitted: np.ndarray | None = None) -> np.ndarray:
        """The weights under which the rows of each arm should follow the model's distributions."""
        return sample.weight

    def floors(self, sample: Sample) -> np.ndarray:
        """The propensity below which a row's weight stops growing, as (arms, 1)."""
        return THIN * sample.shares[:, None]

    def inverse_weights(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """The inverse propensity weights 1[arm = a] / e_a(x), capped."""
        return sample.given / np.maximum(propensities, np.maximum(self.floors(sample), 1e-6))

    def shortfalls(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """How far each squared weight falls short of its expectation 1 / e.

        Where overlap is poor, the rare rows that would carry large weights are missing or capped, so the scores' spread
        understates their error. The sum of these, times the noise, is the variance that goes unseen. As in ltmle, an
        interval has the larger of the variance that was seen and the one that was expected.
        """
        least = np.maximum(self.floors(sample) * SUREST / THIN, 1e-6)
        return 1 / np.maximum(propensities, least) - self.inverse_weights(sample, propensities) ** 2

    def reachable(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """Whether each row had a chance of each arm.

        An estimated propensity is slow to reach zero. So rows below the common support, where nobody got the arm, have
        no chance either, if they are enough for the rule of three to show that their chance is poor.
        """
        least = self.floors(sample)
        below = propensities < np.where(sample.given, propensities, np.inf).min(1, keepdims=True)
        units = np.array([[len(np.unique(sample.key[rows]))] for rows in below])
        is_likely = propensities >= least_chance(sample.arms) * sample.shares[:, None]
        return is_likely & ~(below & (units * least * POOR / THIN >= 3))

    # Retraining

    def certain_rows(self, sample: Sample) -> np.ndarray:
        """Whether each row is known, before any fit, to have had no chance of another arm."""
        return np.zeros(len(sample), bool)

    def arms_in_reach(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """How many arms each row had a chance of, as far as only the fitted propensities can show."""
        return self.reachable(sample, fitted).sum(0)


def even_propensities(sample: Sample) -> np.ndarray:
    """Each arm's share, for every row."""
    return np.repeat(sample.shares[:, None], len(sample), 1)
