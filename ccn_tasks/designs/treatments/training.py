"""What each kind of treatment adds to the fit."""

from dataclasses import replace

import numpy as np

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.designs.treatments.arms import Treatment
from ccn_tasks.designs.treatments.choosing import treatment_for
from ccn_tasks.designs.treatments.dose import Dose
from ccn_tasks.designs.treatments.offer import Offer
from ccn_tasks.errors import InputError
from ccn_tasks.model.compliers import Offers, fit_compliers
from ccn_tasks.model.distillation import made_up
from ccn_tasks.model.doses.teacher import teach_doses
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.lesson import Lesson, Taught
from ccn_tasks.model.stacks.teacher import teach_arms
from ccn_tasks.model.trained import Trained
from ccn_tasks.settings import Settings


class ArmsTraining:
    """The training steps for a treatment with a few arms, and the base class for doses and offers."""

    def check(self, settings: Settings) -> None:
        """Raise InputError if the settings do not suit this kind of treatment. This class accepts any."""

    def teach(self, lesson: Lesson, sample: Sample, order: np.ndarray) -> Taught:
        """Fit the stacked models of the outcome and the effects. `order` maps the lesson's rows to the sample's."""
        return teach_arms(lesson)

    def settled(self, margins: list[Trained], sample: Sample) -> list[Trained]:
        """Return the outcomes' fits, with any values that the design makes certain fixed. This class fixes none."""
        return margins

    def completed(self, margins: list[Trained], sample: Sample, run: Run) -> list[Fitted]:
        """Return each outcome's final model, with any extra effects for the bundle. This class adds none."""
        return [trained.model for trained in margins]


class DoseTraining(ArmsTraining):
    def check(self, settings: Settings) -> None:
        if settings.architecture == "paper":
            raise InputError(
                'A dose needs architecture="monotone", since architecture="paper" has a separate network for each arm.'
            )

    def teach(self, lesson: Lesson, sample: Sample, order: np.ndarray) -> Taught:
        assert sample.arms.doses and sample.dose is not None
        return teach_doses(lesson, sample.arms.doses, sample.dose[order])


class OfferTraining(ArmsTraining):
    def settled(self, margins: list[Trained], sample: Sample) -> list[Trained]:
        if take_up.is_amount(sample):
            return margins
        return [*margins[:-1], _with_certainties(margins[-1], take_up.certain_take_up(sample))]

    def completed(self, margins: list[Trained], sample: Sample, run: Run) -> list[Fitted]:
        *outcomes, taking = margins
        return [*(_with_compliers(trained, taking, sample, run) for trained in outcomes), taking.model]


def training_for(roles: Roles) -> ArmsTraining:
    """Return the training steps for the kind of treatment that these roles describe."""
    return {Treatment: ArmsTraining, Dose: DoseTraining, Offer: OfferTraining}[type(treatment_for(roles))]()


def _with_certainties(trained: Trained, certain: np.ndarray) -> Trained:
    """Return the take-up fit with its probability fixed at 0 or 1 in each arm where `certain` is not NaN."""
    model, _, rows, held_out, told, _ = trained
    means = np.where(np.isnan(certain)[:, None], held_out.means, certain[:, None])
    return trained._replace(
        model=replace(model, certain=certain, teacher=model.teacher and replace(model.teacher, certain=certain)),
        held_out=held_out._replace(means=means),
        told=told._replace(mean=rows.factual(means)[None, None]),
    )


def _with_compliers(outcome: Trained, taking: Trained, sample: Sample, run: Run) -> Fitted:
    """Return the outcome's model with a model of complier effects added, fitted on rows with outcome and take-up.

    The model is returned unchanged for a censored outcome, or if take-up varies too little or the offer has no effect.
    """
    model = outcome.model
    places = taking.index.get_indexer(outcome.index)
    both = places >= 0
    index = outcome.index[both]
    taken = taking.rows.y[places[both]]
    if (
        outcome.rows.censored is not None
        or len(taken) - np.unique(taken, return_counts=True)[1].max(initial=0) < MIN_ROWS
    ):
        return model
    if not (moved := take_up.moved_arms(sample[index.to_numpy()])):
        return model
    reference = sample.arms.need_reference("An effect on compliers")
    panel = outcome.panel and outcome.panel[both]
    offers = Offers(taken, outcome.held_out.e[:, both], taking.held_out.means[:, places[both]], reference, moved, panel)
    cells = made_up(model.encoder.cells(sample.covariates.iloc[index]), outcome.rows.x.shape[1], run.seed)
    x = model.representation.features(cells)
    link = model.network.student.link
    unit = link.unit / taking.model.network.student.link.unit
    return replace(model, compliers=fit_compliers(outcome.rows[both], offers, link, unit, x, run))
