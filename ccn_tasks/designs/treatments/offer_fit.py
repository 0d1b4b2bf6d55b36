"""What a fit adds for an offer, once each outcome and the take-up have their own models."""

from dataclasses import replace

import numpy as np

from ccn_tasks.data.study.arms import MIN_ROWS
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.treatments import take_up
from ccn_tasks.model.compliers import Offers, fit_compliers
from ccn_tasks.model.distillation import made_up
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.run import Run
from ccn_tasks.model.trained import Trained


def with_certainties(trained: Trained, certain: np.ndarray) -> Trained:
    """Take-up's model, with a chance of exactly 0 or 1 in an arm where nobody had a choice. No fit would reach that."""
    model, _, rows, held_out, told = trained
    means = np.where(np.isnan(certain)[:, None], held_out.means, certain[:, None])
    return trained._replace(
        model=replace(model, certain=certain, teacher=model.teacher and replace(model.teacher, certain=certain)),
        held_out=held_out._replace(means=means),
        told=told._replace(mean=rows.factual(means)[None, None]),
    )


def with_compliers(outcome: Trained, taking: Trained, sample: Sample, run: Run) -> Fitted:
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
