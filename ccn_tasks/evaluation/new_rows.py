"""Reading new rows as a trained model's were read, and scoring its distributions on them."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data.cells import values
from ccn_tasks.data.cells.names import Header
from ccn_tasks.data.study.roles import Roles
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.engines.batch import blocks
from ccn_tasks.decision.expressions.columns import Columns
from ccn_tasks.designs.from_table import make_sample
from ccn_tasks.designs.responses.choosing import response_for, response_of
from ccn_tasks.designs.responses.ordered import with_scores
from ccn_tasks.designs.treatments.choosing import treatment_of
from ccn_tasks.errors import InputError
from ccn_tasks.outcome.predictor import Predictor


def mean_crps(model: Predictor, table: pd.DataFrame, columns: Mapping[str, pd.Series]) -> float:
    """Return the model's weighted mean CRPS on a table, with each row scored under the treatment that it had.

    `columns` maps roles, such as "treatment" and "outcome", to their columns.
    """
    if ("event" in columns or "entry" in columns) and model.support.horizon is None:
        raise InputError(
            "An event or entry column is for a model of a censored time, but this one was trained without any. "
            "Leave that column out."
        )
    spelling = values.Spelling.of(table)
    if model.study["roles"].get("time"):
        sample = new_sample(model, table, spelling)
    else:
        sample = _sample(model, table, columns, spelling)
    observation = response_of(sample).observation(sample)
    cells = model.encoder.cells(sample.covariates)
    total = 0.0
    for outcomes, part, _ in blocks(model, cells, Columns(sample.personal), sample.dose):
        for at, predicted in enumerate(outcomes):
            if (own := sample.arm[part.positions] == at).any():
                rows = np.asarray(part.positions)[own]
                total += observation[rows].crps(predicted[own]) @ sample.weight[rows]
    return float(total / sample.weight.sum())


def new_sample(
    model: Predictor, table: pd.DataFrame, spelling: values.Spelling, personal: Collection[str] = (), **changed: Any
) -> Sample:
    """Return a `Sample` of new rows, read with the column roles of the model's training, except those `changed`."""
    header = Header(table.columns)
    trained = model.study["roles"]
    roles = trained | {"covariates": model.encoder.names, "horizon": None}
    roles |= {role: [name for name in trained[role] if header.get(name)] for role in ("categorical", "allow")}
    roles |= {"id": header.get(trained["id"] or ""), "ignore": [] if model.encoder.names else list(table)}
    if " and " in (trained["cluster"] or "") and not header.get(trained["cluster"]):  # a pair, to be found again
        roles["cluster"] = None
    if str(changed.get("cause", trained.get("cause"))) != str(trained.get("cause")):
        raise InputError("A model knows only the cause that it was trained on. To value another, fit a model for it.")
    if changed.get("design"):
        roles["propensity"] = ()
    sample = make_sample(table, Roles(**roles | changed), spelling, personal, model=model)
    return response_of(sample).as_model_saw(sample, model)


def _sample(
    model: Predictor, table: pd.DataFrame, columns: Mapping[str, pd.Series], spelling: values.Spelling
) -> Sample:
    """Return a minimal sample of the rows with a treatment and an outcome, with their table rows as `personal`."""
    named = {role: str(column.name) for role, column in columns.items()}
    labels = {role: model.study["roles"].get(role) for role in ("cause", "censored") if "event" in columns}
    roles = Roles(**named, **labels)  # type: ignore[arg-type]
    own = pd.DataFrame({named[role]: column.array for role, column in columns.items()}, table.index)
    if scores := model.study.get("scores", {}).get(model.outcomes[0]):
        own = with_scores(own, {named["outcome"]: scores})
    response = response_for(roles)
    given = treatment_of(model.arms).read(own[roles.treatment], model.arms, spelling)
    seen = response.read(own, roles, spelling)
    weight = values.numbers(own[roles.weight], spelling) if roles.weight else np.ones(len(table))
    kept = (given.arm >= 0) & ~np.isnan(seen.y)
    if not ((weight[kept] >= 0).all() and weight[kept].sum() > 0):
        raise InputError(
            "Scoring the model needs a row with an arm and an outcome, and weights of zero or more, not all zero."
        )
    sample = Sample(
        covariates=table[[]],
        weight=weight,
        key=np.arange(len(table), dtype=np.uint64),
        propensity=None,
        personal=table,
        arms=model.arms,
        roles=roles,
        **given._asdict(),
        **seen._asdict(),
    ).where(kept & (weight > 0))
    covariates = pd.DataFrame(model.encoder.typed(sample.personal, spelling))
    covariates = covariates.astype({column.name: "category" for column in model.encoder.categories})
    return response.as_model_saw(replace(sample, covariates=covariates), model)
