"""The fit of several outcomes: each on its own, from the rows that have it, and then the copula that joins them."""

from collections.abc import Callable
from dataclasses import asdict, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study import splits
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.designs.missing import alone, margin
from ccn_tasks.designs.responses.choosing import response_of
from ccn_tasks.designs.treatments.training import training_for
from ccn_tasks.errors import InputError
from ccn_tasks.model.copula import fit_copula
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.run import Run
from ccn_tasks.model.trained import Trained
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.settings import Settings


def fit_jointly(
    sample: Sample, settings: Settings, train: Callable[[Sample, Settings, Encoder], Trained], run: Run, complete: bool
) -> Fitted:
    """Fit a model of each outcome, and return one model that joins them with a Gaussian copula.

    `train` fits one outcome, with an encoder that all of them share. No outcome is a covariate of another. With
    `complete`, the design also adds its further models, such as that of the complier effects.
    """
    if settings.architecture == "paper":
        raise InputError('Several outcomes need architecture="monotone", since "paper" gives no held-out predictions.')
    sample = replace(sample, covariates=sample.covariates.reset_index(drop=True))
    order = np.argsort(splits.uniform(sample.key, settings.seed), kind="stable")
    encoder = Encoder.learn(sample.covariates.iloc[order])
    margins = [
        train(margin(sample, at), replace(settings, outcome_type="auto") if at else settings, encoder)
        for at in sample.outcomes
    ]
    training = training_for(sample.roles)
    margins = training.settled(margins, sample)
    spans = np.stack([_held_out_pits(trained, alone(sample, at)) for at, trained in enumerate(margins)])
    copula = fit_copula(spans[..., order], sample.arm[order], sample.weight[order])

    def joined(models: list[Fitted]) -> Fitted:
        first, *further = models
        # An interval is as wide as the outcome with the fewest rows calls for.
        members = replace(first.members, arm_rows=np.min([each.members.arm_rows for each in models], 0).tolist())
        study = first.study | sample.notes | {"roles": asdict(sample.roles)}
        return replace(first, members=members, study=study, further=tuple(further), copula=copula)

    models = [trained.model for trained in margins]
    teacher = joined([model.teacher or model for model in models])
    if complete:
        models = training.completed(margins, sample, run)
    return replace(joined([replace(model, teacher=None) for model in models]), teacher=teacher)


def _held_out_pits(trained: Trained, sample: Sample) -> np.ndarray:
    """Return the lower and upper ends of each row's held-out PIT, as (2, rows). A row not used in training has NaN."""
    model, index, rows, _, told, _ = trained
    g = model.network.g
    law = g.law(NUMPY, model.network.family, told, g.represent(NUMPY, rows.x.T), rows.design)
    outcome = Distribution(law, np.ones(1))
    spans = np.full((2, len(sample)), np.nan)
    spans[:, index] = response_of(sample).pit_spans(outcome, sample[index.to_numpy()])
    return spans
