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
    """For a treatment that is one of a few arms. The others override what differs from this."""

    def check(self, settings: Settings) -> None:
        """Refuse settings that cannot serve this treatment."""

    def teach(self, lesson: Lesson, sample: Sample, order: np.ndarray) -> Taught:
        """Stack the outcome and the effects. `order` has the sample's position for each of the lesson's rows."""
        return teach_arms(lesson)

    def settled(self, margins: list[Trained], sample: Sample) -> list[Trained]:
        """The fits of several outcomes, with whatever the design makes certain."""
        return margins

    def completed(self, margins: list[Trained], sample: Sample, run: Run) -> list[Fitted]:
        """The models of several outcomes, with any further effects that a bundle holds."""
        return [trained.model for trained in margins]


class DoseTraining(ArmsTraining):
    def check(self, settings: Settings) -> None:
        if settings.architecture == "paper":
            raise InputError('A dose needs architecture="monotone", since the paper\'s has a network for each arm.')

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
    """That of the treatment which these roles describe."""
    return {Treatment: ArmsTraining, Dose: DoseTraining, Offer: OfferTraining}[type(treatment_for(roles))]()


def _with_certainties(trained: Trained, certain: np.ndarray) -> Trained:
    """Take-up's model, with a chance of exactly 0 or 1 in an arm where nobody had a choice. No fit would reach that."""
    model, _, rows, held_out, told = trained
    means = np.where(np.isnan(certain)[:, None], held_out.means, certain[:, None])
    return trained._replace(
        model=replace(model, certain=certain, teacher=model.teacher and replace(model.teacher, certain=certain)),
        held_out=held_out._replace(means=means),
        told=told._replace(mean=rows.factual(means)[None, None]),
    )


def _with_compliers(outcome: Trained, taking: Trained, sample: Sample, run: Run) -> Fitted:
    """An outcome's model, with each person's effect of taking the treatment, from the rows that have both."""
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
    offers = Offers(taken, outcome.held_out.e[:, both], taking.held_out.means[:, places[both]], reference, moved)
    cells = made_up(model.encoder.cells(sample.covariates.iloc[index]), outcome.rows.x.shape[1], run.seed)
    x = model.representation.features(cells)
    link = model.network.student.link
    unit = link.unit / taking.model.network.student.link.unit
    return replace(model, compliers=fit_compliers(outcome.rows[both], offers, link, unit, x, run))
