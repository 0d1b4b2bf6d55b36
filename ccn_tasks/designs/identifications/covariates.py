"""Identification by covariates (unconfoundedness). Every other identification subclasses this one."""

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
from ccn_tasks.outcome.predictor import Predictor

if TYPE_CHECKING:
    from ccn_tasks.model.fitted import Fitted


class Identification:
    """The observational design, in which the covariates hold all confounders, and the base class of the others.

    Its methods are the hooks that reading, fitting and evaluation call. Propensities are (arms, rows). `fitted`
    propensities are the model's, which use the covariates alone.
    """

    name = "observational"  # as `--design` and the results call it
    knows_propensities = False  # whether the propensities are the true assignment probabilities, and not estimates
    cancels_levels = False  # whether each cluster's fixed effect on the outcome cancels out

    # Reading

    def prepared(self, sample: Sample, nuisances: Nuisances) -> Sample:
        """Return the rows that this design can compare, with anything it adds. `nuisances` are for the same rows."""
        return sample

    def after_dropout(self, sample: Sample, assigned: Sample) -> Sample | None:
        """Return the sample reweighted if missing outcomes in `assigned` make further rows unusable, or else None."""
        return None

    def assumption(self, sample: Sample) -> str:
        """Return the design's identifying assumption, as a clause for a message."""
        return "the covariates hold everything that affected both the treatment and the outcome"

    # The fit

    def for_fit(self, sample: Sample) -> Sample:
        """Return the rows to train on, with any covariates that the design adds."""
        return sample

    def regressed(self, target: Target, sample: Sample, order: np.ndarray) -> np.ndarray:
        """Return the values that the outcome learners regress. `order` maps the target's rows to the sample's."""
        return target.regressed

    def completed(self, model: "Fitted", sample: Sample) -> "Fitted":
        """Return the trained model, with anything that the design adds from the whole sample. This class adds none."""
        return model

    def propensity_learners(self, learners: Learners) -> Learners:
        """Return the learners to stack for the propensity model. This class keeps all of them."""
        return learners

    def balanced(self, rows: Rows, fitted: np.ndarray, sample: Sample, order: np.ndarray) -> Rows:
        """Return `rows` reweighted so that the arm depends only on the covariates. `order` maps them to the sample."""
        return rows

    def strata(self, sample: Sample) -> list[np.ndarray]:
        """Return each row's stratum, for each kind of stratum whose fixed effects must cancel. This class has none."""
        return []

    def slopes(self, sample: Sample) -> list[np.ndarray]:
        """Return the features on which each stratum has a slope of its own, which must cancel too. Here, none."""
        return []

    def periods(self, sample: Sample) -> list[np.ndarray]:
        """Return each row's period, for each kind of period whose fixed effects must cancel too. Here, none."""
        return []

    # The evaluation

    def can_cross_fit(self, sample: Sample) -> bool:
        """Return whether a policy can be learned and cross-fitted. If not, only `own_estimates` are reported."""
        return True

    def as_predicted(self, model: Predictor, test: Sample) -> Sample:
        """Return held-out rows with their outcomes in the form that the model predicts. This class changes nothing."""
        return test

    def own_estimates(self, sample: Sample) -> dict[str, Any]:
        """Return the entries of metrics.json that this design estimates by its own method. This class has none."""
        return {}

    def treated(self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the propensities for an effect on the treated, and each row's weight among each arm's treated."""
        return propensities, 1.0 * sample.given

    def propensities(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Return each row's propensities under this design. For this class they are the `fitted` ones."""
        return fitted

    def plain_propensities(self, sample: Sample) -> np.ndarray:
        """Return the propensities that ignore the covariates, for the design's textbook estimator."""
        return self.propensities(sample, even_propensities(sample))

    def weighting(
        self, sample: Sample, propensities: np.ndarray, fitted: np.ndarray, means: np.ndarray, residual: np.ndarray
    ) -> Weighting:
        """Return the weights by which each row's residual corrects the model's predictions in an AIPW estimate.

        `means` are the predicted outcomes, as (arms, rows). Each row's `residual` is from that of its own arm.
        """
        inverse = self.inverse_weights(sample, propensities)
        return Weighting(treatment_for(sample.roles).mean_weights(sample, inverse), inverse)

    def comparable_weights(self, sample: Sample, fitted: np.ndarray | None = None) -> np.ndarray:
        """Return the row weights under which each arm's outcomes should match the model's predicted distributions."""
        return sample.weight

    def floors(self, sample: Sample) -> np.ndarray:
        """Return each arm's floor, as (arms, 1), at which propensities are clipped before they are inverted."""
        return THIN * sample.shares[:, None]

    def inverse_weights(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """Return the inverse propensity weights 1[arm = a] / e_a(x), with e clipped at `floors`, as (arms, rows)."""
        return sample.given / np.maximum(propensities, np.maximum(self.floors(sample), 1e-6))

    def shortfalls(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """Return how far each squared inverse propensity weight falls short of its expectation 1 / e.

        Where overlap is poor, the rare rows that would carry large weights are missing or capped, so the scores' spread
        understates their error. The sum of these, times the noise, is the variance that goes unseen. As in ltmle, an
        interval has the larger of the variance that was seen and the one that was expected.
        """
        least = np.maximum(self.floors(sample) * SUREST / THIN, 1e-6)
        return 1 / np.maximum(propensities, least) - self.inverse_weights(sample, propensities) ** 2

    def reachable(self, sample: Sample, propensities: np.ndarray) -> np.ndarray:
        """Return whether each row had a real probability of each arm (overlap), as (arms, rows).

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
        """Return whether each row is known, before any fit, to have been certain of its arm. Here none is."""
        return np.zeros(len(sample), bool)

    def arms_in_reach(self, sample: Sample, fitted: np.ndarray) -> np.ndarray:
        """Return the number of arms in which each row has overlap, judged by the `fitted` propensities."""
        return self.reachable(sample, fitted).sum(0)


def even_propensities(sample: Sample) -> np.ndarray:
    """Return each arm's overall share as the propensity of every row, as (arms, rows)."""
    return np.repeat(sample.shares[:, None], len(sample), 1)
