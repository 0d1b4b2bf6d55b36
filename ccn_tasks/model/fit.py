"""The whole fit, from a checked sample to a trained model. It is a pure function of the sample and the settings."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import torch

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.copies import without_copies
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.distillation import made_up, teach
from ccn_tasks.model.doses.rows import DoseRows
from ccn_tasks.model.doses.teacher import DoseTeacher
from ccn_tasks.model.extrapolation import Damping
from ccn_tasks.model.features.representation import encode_sample, represent
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.features.weighting import effective_rows, evidence_weights, unconfounded
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.joint import Trained, fit_jointly
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.link import Link
from ccn_tasks.model.nn.g import Given
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.nn.network import Network, given
from ccn_tasks.model.nn.paper import train_paper
from ccn_tasks.model.nn.training import train_g
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.effect import EFFECT_LEARNERS
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS, Outcome, also_with_propensity, learners_for
from ccn_tasks.model.stacks.propensity import PROPENSITY_LEARNERS, Propensity
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners
from ccn_tasks.model.stacks.teacher import Answers, Teacher
from ccn_tasks.model.supports import choose_supports
from ccn_tasks.model.threads import one_thread
from ccn_tasks.model.truncation import working_times
from ccn_tasks.outcome.predictor import Members
from ccn_tasks.outcome.restricting import restricted_support
from ccn_tasks.settings import Settings

ALPHA = 5e-4  # the default weight of the Wass-loss


@dataclass(frozen=True)
class Stacks:
    """The learners of each stack, by name. An ablation passes in fewer."""

    propensity: Learners = field(default_factory=lambda: PROPENSITY_LEARNERS)
    outcome: Learners = field(default_factory=lambda: OUTCOME_LEARNERS)
    effect: Learners = field(default_factory=lambda: EFFECT_LEARNERS)


def fit(
    sample: Sample,
    settings: Settings,
    progress: Callable[[int], object] = lambda steps: None,
    stacks: Stacks | None = None,
    *,
    compliers: bool = True,
) -> Fitted:
    """Train a model. `progress` is told of each step of a network. An evaluation needs no model of `compliers`."""
    sample.check_sizes(least=4)  # a fold may hold fewer than a whole table must
    run = Run(settings.steps, settings.seed, _device(settings.device), progress)
    if settings.architecture == "paper":  # which takes only its propensities from the stacks
        if sample.dose is not None:
            raise InputError('A dose needs architecture="monotone", since the paper\'s has a network for each arm.')
        stacks = Stacks(outcome={CONSTANT: Constant()}, effect={CONSTANT: Constant()})

    def train(one: Sample, settings: Settings, encoder: Encoder | None = None) -> Trained:
        return _fit(without_copies(one), settings, run, stacks or Stacks(), _facts(one), encoder)

    with one_thread(), torch.enable_grad():
        if sample.further is None:
            return train(sample, settings).model
        return fit_jointly(sample, settings, train, run, compliers)


def _fit(sample: Sample, settings: Settings, run: Run, stacks: Stacks, facts: dict, encoder: Encoder | None) -> Trained:
    adjusted = settings.method == "FCCN" and settings.beta != 0
    alpha = (ALPHA if settings.alpha is None else settings.alpha) * (settings.method == "FCCN")

    # Encode the covariates, and see what values the outcome can take.
    encoded = encode_sample(sample, settings.members, settings.seed, encoder)
    training_support, support, y = choose_supports(encoded.rows, settings, sample.roles.outcomes[0])
    link = Link.of(training_support, y, censored=sample.event is not None)
    target = working_times(encoded.rows, link.target(y))
    representation, rows, panel = represent(encoded, target, sample.units, settings.seed)

    # Stack the learners: for e by the Assign-loss, for the outcome by squared error, and for effects by the R-loss.
    propensity = Propensity.fit(rows, stacks.propensity)
    if sample.propensity is not None:
        rows = unconfounded(rows, propensity.held_out, sample.propensity[encoded.order].T)
    learners = learners_for(stacks.outcome, link, run)
    teacher: Teacher | DoseTeacher
    if sample.dose is not None and (doses := sample.arms.doses):
        at_knots = DoseRows.of(rows, doses, sample.dose[encoded.order])
        teacher, held_out = DoseTeacher.fit(at_knots, propensity, panel, link, learners, run, adjusted)
        told = _given(held_out, at_knots, link, adjusted)
        rows = replace(rows, blend=doses.blend(NUMPY, at_knots.dose).T)
        damping = None
    else:
        learners = also_with_propensity(learners, propensity) if adjusted else learners
        outcome = Outcome.fit(rows, propensity.held_out, link, learners)
        teacher, held_out = Teacher.fit(rows, propensity, outcome, panel, stacks.effect, adjusted).levelled(rows)
        told = _given(held_out, rows, link, adjusted)
        damping = Damping.fit(rows, held_out.means)

    # Distil the stacks into a network, which is all that a bundle holds of them.
    x = representation.features(made_up(encoded.cells, rows.x.shape[1], settings.seed))
    student, widening = teach(teacher, x, rows.folds, len(rows), run)

    # Train g by the g-loss and the Wass-loss, around means that never saw its rows.
    family = Family.of(training_support, y)
    g = train_g(
        replace(rows, y=y, weight=evidence_weights(rows)),
        told,
        link,
        family,
        run,
        alpha=alpha,
        own_shapes=settings.learner == "T",
        horizon=sample.horizon,
    )

    facts = facts | {"no_overlap": propensity.no_overlap}
    network = Network(student, damping, g, replace(family, support=support), widening, adjusted)
    support = support if sample.horizon is None else restricted_support(support, sample.horizon)
    members = Members(["stack"], [1.0], rows.folds, effective_rows(rows))
    ensemble = Fitted(representation, support, sample.arms, members, network, None, settings, facts)
    if settings.architecture == "paper":
        paper = train_paper(replace(encoded.rows, weight=rows.weight), settings, run)
        members = replace(members, recipes=["paper"], folds=1)
        model = replace(ensemble, support=paper.support, members=members, paper=paper)
    else:
        model = ensemble.averaged()
    return Trained(model, sample.covariates.index[encoded.order], rows, held_out, told)


def _given(held_out: Answers, rows: Rows, link: Link, reads_e: bool) -> Given:
    """What g is told of each training row, under the arm or the dose that it had."""
    mean = link.within(NUMPY, rows.factual(held_out.means))
    prognosis = rows.shares @ held_out.means
    return given(NUMPY, mean[None, None], prognosis[None], np.log(held_out.noise)[None], held_out.e, reads_e)


def _facts(sample: Sample) -> dict:
    """What a bundle's manifest says of its study."""
    sd = float(np.sort(np.minimum(sample.y, sample.horizon or np.inf)).std() or np.sort(sample.y).std())
    rows = dict(zip(sample.arms.names, np.bincount(sample.arm).tolist(), strict=True))
    return {"roles": asdict(sample.roles), "outcome_sd": sd} | sample.notes | {"rows": rows}


def _device(name: str) -> str:
    """`auto` is the CPU, since training has never been run on a GPU."""
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device={quote(name)} needs a GPU that torch can use, but there is none. Use "auto".')
    return "cpu" if name == "auto" else name
