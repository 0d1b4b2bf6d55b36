"""The first half of the fit: the stacks for the propensities, the outcome and the effects."""

from typing import NamedTuple

from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.design import Design
from ccn_tasks.designs.responses.observed import Target
from ccn_tasks.designs.treatments.training import training_for
from ccn_tasks.model.features.representation import Representation, encode_sample, represent
from ccn_tasks.model.features.training_rows import Encoded
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.lesson import Lesson, Taught
from ccn_tasks.model.stacks.outcome import learners_for
from ccn_tasks.model.stacks.propensity import PROPENSITY_LEARNERS, Propensity
from ccn_tasks.model.stacks.stacking import Learners
from ccn_tasks.settings import Settings


class StackedMeans(NamedTuple):
    """The fitted stacks, and what they were fitted to."""

    encoded: Encoded
    target: Target
    representation: Representation
    lesson: Lesson
    taught: Taught


def stack_means(
    sample: Sample, settings: Settings, run: Run, learners: Learners, encoder: Encoder | None = None
) -> StackedMeans:
    """Cross-fit the stacks for the propensity, the outcome and the effects to a sample that has one outcome."""
    _, response, identification = Design.of(sample)

    # Encode the covariates, and see what values the outcome can take.
    encoded = encode_sample(sample, settings.members, settings.seed, encoder)
    target = response.target(encoded.rows, settings, sample)
    regressed = identification.regressed(target, sample, encoded.order)
    strata = identification.strata(sample)
    slopes = identification.slopes(sample)
    periods = identification.periods(sample)
    representation, rows, panel = represent(encoded, regressed, strata, slopes, periods, settings.seed)

    # Stack e by the Assign-loss, and weight the rows so that the arms can be compared.
    propensity = Propensity.fit(rows, identification.propensity_learners(PROPENSITY_LEARNERS))
    rows = identification.balanced(rows, propensity.held_out, sample, encoded.order)

    # Stack the outcome by squared error, and the effects by the R-loss.
    adjusted = settings.method == "FCCN" and settings.beta != 0
    lesson = Lesson(rows, propensity, panel, target.link, learners_for(learners, target.link, run), run, adjusted)
    taught = training_for(sample.roles).teach(lesson, sample, encoded.order)
    return StackedMeans(encoded, target, representation, lesson, taught)
