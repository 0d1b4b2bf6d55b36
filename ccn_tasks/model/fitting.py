"""From a checked sample to a trained model. A fit is a pure function of the sample's content and the settings."""

from dataclasses import asdict, replace

import numpy as np
import torch

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study.encoding import Encoder
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.data.study.training_rows import encode_rows
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.default import Default
from ccn_tasks.model.distilling import distil
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.mixtures import Family
from ccn_tasks.model.paper import train_paper
from ccn_tasks.model.representation import Representation, Represented
from ccn_tasks.model.tensors import TORCH, tensor
from ccn_tasks.model.threads import one_thread
from ccn_tasks.model.training import Progress, Run
from ccn_tasks.outcome.choosing import choose_support, choose_time_support
from ccn_tasks.outcome.predictor import Cells, Members
from ccn_tasks.outcome.restricting import restricted, restricted_support
from ccn_tasks.outcome.support import Support
from ccn_tasks.regression.rows import Rows
from ccn_tasks.regression.targets import Target
from ccn_tasks.regression.weighting import in_evidence_units, unconfounded
from ccn_tasks.settings import Settings

ALPHA = 5e-4
MOSTLY_BODY = 0.25  # with no more than this share of outcomes on atoms, the location can be fitted by least squares
DISTILLED_ROWS, MADE_UP_CELLS = 12_000, 30_000_000
MIXING, FEW_ROWS = 0.35, 1500  # a made-up row takes up to this share of its columns from another: less if rows are many


def fit(sample: Sample, settings: Settings, progress: Progress = lambda steps: None) -> Fitted:
    """Train a model. `progress` is told of each few steps."""
    sample.check_sizes(least=4)  # a fold may hold fewer than a whole table must
    _check_outcome_type(sample, settings)
    device = _device(settings.device)
    with one_thread(), torch.enable_grad():
        order, encoder, cells, rows = encode_rows(
            sample.covariates,
            sample.arm,
            sample.y,
            sample.weight,
            sample.units,
            folds=settings.members,
            seed=settings.seed,
            event=sample.event,
        )
        sd = float(np.minimum(rows.y, sample.horizon or np.inf).std() or rows.y.std())
        study = {"roles": asdict(sample.roles), "outcome_sd": sd} | sample.notes
        study["rows"] = dict(zip(sample.arms.names, np.bincount(rows.arm).tolist(), strict=True))
        if sample.horizon is None:
            training, support = choose_support(rows, settings.outcome_type)
        else:
            support, rows = choose_time_support(rows)
            training = support
        target = _target(rows.y, training)
        adjusted = settings.method == "FCCN" and settings.beta != 0
        representation, read = Representation.learn(encoder, cells, rows, target(rows.y), reads_e=adjusted)
        read = in_evidence_units(
            read if sample.propensity is None else unconfounded(read, sample.propensity[order]), target(rows.y)
        )
        effective = (np.bincount(rows.arm, read.weight) ** 2 / np.bincount(rows.arm, read.weight**2)).tolist()
        if settings.architecture == "paper":
            paper = train_paper(replace(rows, weight=read.weight), settings, device, progress)
            members = Members(["paper"], [1.0], 1, effective)
            return Fitted(encoder, paper.support, sample.arms, members, representation, paper, settings, study)

        def make_up(count: int) -> Represented:
            return representation.rows(
                encoder, _made_up(cells, min(count, max(DISTILLED_ROWS, MADE_UP_CELLS // read.x.shape[1])))
            )

        alpha = (ALPHA if settings.alpha is None else settings.alpha) * (settings.method == "FCCN")
        run = Run(Family.of(training, rows.y), settings.steps, alpha, settings.seed, device, progress, sample.horizon)
        family = replace(run.family, support=support)
        default = Default(
            read, run, family, target, _numeric(encoder, read), settings.learner == "T", adjusted, make_up
        )
        ensemble, stack = default.train()
        members = Members(list(stack.networks), stack.weights.tolist(), rows.folds, effective)
        support = ensemble.family.support if sample.horizon is None else restricted_support(support, sample.horizon)
        fitted = Fitted(encoder, support, sample.arms, members, representation, ensemble, settings, study)
        made_up = Represented(*(None if part is None else tensor(part) for part in make_up(DISTILLED_ROWS)))
        x, arms = ensemble.inputs(TORCH, made_up)
        student = distil(
            ensemble, stack.weights, x, arms, lambda law: restricted(law, sample.horizon).mean() / sd, sample.horizon
        )
        return fitted if student is None else fitted.distilled_to(student)


def _target(y: np.ndarray, support: Support) -> Target:
    def latent(outcomes: np.ndarray) -> np.ndarray:
        return support.latent(NUMPY, np.maximum(outcomes, y[y > 0].min() / 2) if support.log else outcomes)

    return Target.of(y, latent if support.body and np.isin(y, support.atoms).mean() <= MOSTLY_BODY else None)


def _numeric(encoder: Encoder, rows: Rows) -> np.ndarray:
    """Which features do not come from a category's indicators."""
    found = np.ones(rows.x.shape[1], bool)
    categories = {column.name for column in encoder.categories}
    found[: len(encoder.sources)] = [name not in categories for name, _ in encoder.sources]
    return found


def _made_up(cells: Cells, count: int) -> Cells:
    """Rows like new ones: training rows, each column's extremes among them, with some columns taken from others."""
    rng, rows = np.random.default_rng(0), len(next(iter(cells.values())))
    own = np.arange(count) % rows
    mixing, other = rng.uniform(0, MIXING * min(1.0, (FEW_ROWS / rows) ** 0.5), count), rng.integers(rows, size=count)
    found, order = {}, rng.permutation(count)
    for name, column in cells.items():
        mixed = column[np.where(rng.random(count) < mixing, other, own)]
        filled = np.nan_to_num(column, nan=np.nanmedian(column) if not np.isnan(column).all() else 0.0)
        mixed[rng.integers(count, size=8)] = np.repeat([filled.min(), filled.max()], 4)  # or a rare value might be lost
        found[name] = mixed[order]
    return found


def _check_outcome_type(sample: Sample, settings: Settings) -> None:
    kind = settings.outcome_type
    if sample.event is not None and (kind == "real" or settings.architecture == "paper"):
        raise InputError('A time to an event cannot have outcome_type="real" or architecture="paper".')
    if kind in ("positive", "count") and (sample.y < 0).any():
        raise InputError(f"A {kind} outcome cannot be negative, but {quote(sample.roles.outcome)} is in some rows.")
    if kind == "count" and (sample.y != sample.y.round()).any():
        raise InputError(f"A count must be a whole number, but {quote(sample.roles.outcome)} is not in some rows.")


def _device(name: str) -> torch.device:
    """`auto` is the CPU, since training has never been run on a GPU."""
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device={quote(name)} needs a GPU that torch can use, but there is none. Use "auto".')
    return torch.device("cpu" if name == "auto" else name)
