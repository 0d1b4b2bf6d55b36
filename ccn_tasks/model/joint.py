"""The fit of several outcomes: each on its own, from the rows that have it, and then the copula that joins them."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.checks import take_up
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.errors import InputError
from ccn_tasks.model.compliers import Offers, fit_compliers
from ccn_tasks.model.copula import fit_copula
from ccn_tasks.model.distillation import made_up
from ccn_tasks.model.features.rows import Rows
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.nn.g import Given
from ccn_tasks.model.run import Run
from ccn_tasks.model.stacks.teacher import Answers
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.settings import Settings


class Trained(NamedTuple):
    """The model of one outcome, and what it made of its training rows while they were held out."""

    model: Fitted
    index: pd.Index  # the sample's label for each of the rows
    rows: Rows
    held_out: Answers
    told: Given  # what g was told of each


def fit_jointly(
    sample: Sample, settings: Settings, train: Callable[[Sample, Settings, Encoder], Trained], run: Run, compliers: bool
) -> Fitted:
    """`train` fits one outcome, with an encoder that all of them share. No outcome is a covariate of another."""
    if settings.architecture == "paper":
        raise InputError('Several outcomes need architecture="monotone", since the paper\'s has no held-out rows.')
    sample = replace(sample, covariates=sample.covariates.reset_index(drop=True))
    order = np.argsort(splits.uniform(sample.key, settings.seed), kind="stable")
    encoder = Encoder.learn(sample.covariates.iloc[order])
    margins = [
        train(sample.margin(at), replace(settings, outcome_type="auto") if at else settings, encoder)
        for at in sample.outcomes
    ]
    if sample.roles.received:
        margins[-1] = _with_certainties(margins[-1], take_up.certain_take_up(sample))
    spans = np.stack([_held_out_pits(trained, sample.outcomes[at]) for at, trained in enumerate(margins)])
    copula = fit_copula(spans[..., order], sample.arm[order], sample.weight[order])

    def joined(models: list[Fitted]) -> Fitted:
        first, *further = models
        # An interval is as wide as the outcome with the fewest rows calls for.
        members = replace(first.members, arm_rows=np.min([each.members.arm_rows for each in models], 0).tolist())
        study = first.study | sample.notes | {"roles": asdict(sample.roles)}
        return replace(first, members=members, study=study, further=tuple(further), copula=copula)

    models = [trained.model for trained in margins]
    teacher = joined([model.teacher or model for model in models])
    if compliers and sample.roles.received:
        models[:-1] = [_with_compliers(trained, margins[-1], sample, run) for trained in margins[:-1]]
    return replace(joined([replace(model, teacher=None) for model in models]), teacher=teacher)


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
    taken = sample.taken[index].astype(int)
    if outcome.rows.censored is not None or np.bincount(taken, minlength=2).min() < MIN_ROWS:
        return model
    if not (moved := take_up.moved_arms(sample[index.to_numpy()])):
        return model
    reference = sample.arms.need_reference("An effect on compliers")
    offers = Offers(taken, outcome.held_out.e[:, both], taking.held_out.means[:, places[both]], reference, moved)
    cells = made_up(model.encoder.cells(sample.covariates.iloc[index]), outcome.rows.x.shape[1], run.seed)
    x = model.representation.features(cells)
    return replace(model, compliers=fit_compliers(outcome.rows[both], offers, model.network.student.link, x, run))


def _held_out_pits(trained: Trained, y: np.ndarray) -> np.ndarray:
    """The two ends of the span in which each row's PIT lies, as (2, rows). They are NaN for a row that was not used."""
    model, index, rows, _, told = trained
    g = model.network.g
    law = g.law(NUMPY, model.network.family, told, g.represent(NUMPY, rows.x.T), rows.design)
    outcome = Distribution(law, np.ones(1))
    # Nothing is known of a time past the horizon, or past its censoring, but that it is later.
    seen = np.minimum(y[index], model.support.horizon or np.inf)
    is_later = (y[index] > seen) | (False if rows.censored is None else ~np.isnan(rows.censored))
    upto = outcome.cdf(seen)
    spans = np.full((2, len(y)), np.nan)
    spans[0, index] = np.where(is_later, upto, outcome.cdf_below(seen))
    spans[1, index] = np.where(is_later, 1.0, upto)
    return spans
