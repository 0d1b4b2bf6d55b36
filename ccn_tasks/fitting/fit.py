"""The whole fit, from a checked sample to a trained model. It is a pure function of the sample and the settings."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np
import torch

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.copies import without_copies
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.identifications.choosing import identification_of
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.responses.training import g_training_for
from ccn_tasks.designs.treatments.training import training_for
from ccn_tasks.errors import InputError, quote
from ccn_tasks.fitting.joint import fit_jointly
from ccn_tasks.fitting.means import stack_means
from ccn_tasks.model.distillation import teach
from ccn_tasks.model.features.weighting import design_effect, effective_rows, evidence_weights
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.learners.constant import Constant
from ccn_tasks.model.nn.g import standardised
from ccn_tasks.model.nn.mixtures import Family
from ccn_tasks.model.nn.network import Network, given
from ccn_tasks.model.nn.paper_training import train_paper
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.outcome import OUTCOME_LEARNERS
from ccn_tasks.model.stacks.shape import Shapes
from ccn_tasks.model.stacks.stacking import CONSTANT, Learners
from ccn_tasks.model.stacks.within import as_seen
from ccn_tasks.model.threads import one_thread
from ccn_tasks.model.trained import Trained
from ccn_tasks.outcome.predictor import Members
from ccn_tasks.settings import Settings

ALPHA = 5e-4  # the default weight of the Wass-loss


def fit(
    sample: Sample,
    settings: Settings,
    progress: Callable[[int], object] = lambda steps: None,
    *,
    learners: Learners = OUTCOME_LEARNERS,
    compliers: bool = True,
) -> Fitted:
    """Train the whole model on a checked sample, with these settings, and return it.

    `progress` is called after each step of a network. `learners` are those of the outcome's stack. With `compliers`
    false, no model of each person's complier effect is fitted, since an evaluation needs none.
    """
    sample.check_sizes(least=4)  # a fold may hold fewer than a whole table must
    identification = identification_of(sample)
    rows = identification.for_fit(sample.noting(rows_hash=sample.rows_hash()))
    run = Run(settings.steps, settings.seed, _device(settings.device), progress)
    training_for(sample.roles).check(settings)
    if settings.architecture == "paper":  # the paper's network needs the stacks only for propensities
        learners = {CONSTANT: Constant()}

    def train(one: Sample, settings: Settings, encoder: Encoder | None = None) -> Trained:
        return _fit(without_copies(one), settings, run, learners, _facts(one), encoder)

    with one_thread(), torch.enable_grad():
        model = (
            train(rows, settings).model if rows.further is None else fit_jointly(rows, settings, train, run, compliers)
        )
        return identification.completed(model, sample)


def _fit(
    sample: Sample, settings: Settings, run: Run, learners: Learners, facts: dict, encoder: Encoder | None
) -> Trained:
    encoded, target, representation, lesson, taught = stack_means(sample, settings, run, learners, encoder)
    teacher, held_out, rows, mean, damping, groups = taught
    response = response_of(sample)
    link = target.link
    adjusted = lesson.adjusted

    # Stack the shape of each arm's residuals, around means that never saw the rows.
    mean = link.within(NUMPY, mean)
    for_levels = 0.0
    if lesson.panel:
        mean, for_levels = as_seen(rows, mean, held_out.e, lesson.panel, link)
    prognosis = teacher.shares @ held_out.means
    noise = np.log(held_out.noise)
    told = given(NUMPY, mean[None, None], prognosis[None], noise[None], held_out.e, np.empty((0, len(rows))), adjusted)
    family = Family.of(target.training_support, target.y)
    weighted = replace(rows, weight=response.g_weights(rows, held_out.e)) if adjusted else rows
    informed = replace(weighted, x=teacher.outcome.scaling.appended(rows.x, prognosis), y=target.y)
    residual = standardised(link, family, told, target.y)
    groups = groups[:0] if settings.architecture == "paper" else groups
    shapes = Shapes.fit(informed, residual, family, groups, teacher.effect_relevance[: rows.folds])
    told = told._replace(shape=shapes.held_out[None])

    # Distil the stacks into a network, which is all that a bundle holds of them.
    student, widening, gap = teach(taught, shapes, encoded.cells, representation.features, run)

    # Train g by the g-loss and the Wass-loss.
    outcomes = replace(rows, y=target.y, weight=evidence_weights(weighted))
    clustering = design_effect(weighted, residual, sample.key[encoded.order])
    own_shapes = settings.learner == "T"
    training = g_training_for(response)(outcomes, told, link, family, own_shapes, sample.horizon, run, clustering)
    alpha = ALPHA if settings.alpha is None else settings.alpha
    g = training.train(alpha if settings.method == "FCCN" else 0.0)

    by_arm = {sample.arms.names[arm]: dict(weights) for arm, weights in teacher.effect_weights.items()}
    stack_weights = {"outcome": dict(teacher.outcome.means.weights), "effect": by_arm}
    facts = facts | {
        "no_overlap": lesson.propensity.no_overlap,
        "student_over_teacher": gap,
        "stack_weights": stack_weights,
    }
    family = replace(family, support=target.network_support)
    network = Network(student, damping, g, family, widening + for_levels, adjusted)
    members = Members(["stack"], [1.0], rows.folds, [each / clustering for each in effective_rows(rows)])
    ensemble = Fitted(representation, target.support, sample.arms, members, network, None, settings, facts)
    if settings.architecture == "paper":
        paper = train_paper(replace(encoded.rows, weight=rows.weight), settings, run)
        members = replace(members, recipes=["paper"], folds=1)
        model = replace(ensemble, support=paper.support, members=members, paper=paper)
    else:
        model = ensemble.averaged()
    return Trained(model, sample.covariates.index[encoded.order], rows, held_out, told, lesson.panel)


def _facts(sample: Sample) -> dict:
    """Return the facts about the study that a bundle's manifest records: roles, outcome sd, notes and rows per arm."""
    sd = float(np.sort(np.minimum(sample.y, sample.horizon or np.inf)).std() or np.sort(sample.y).std())
    rows = dict(zip(sample.arms.names, np.bincount(sample.arm).tolist(), strict=True))
    return {"roles": asdict(sample.roles), "outcome_sd": sd} | sample.notes | {"rows": rows}


def _device(name: str) -> str:
    """Return the torch device, or raise `InputError` if CUDA is missing. `auto` is the CPU, as GPUs are untested."""
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device={quote(name)} needs a GPU that torch can use, but there is none. Use "auto".')
    return "cpu" if name == "auto" else name
