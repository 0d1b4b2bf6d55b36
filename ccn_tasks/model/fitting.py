"""From a checked sample to a trained model."""

from dataclasses import asdict

import numpy as np
import torch

from ccn_tasks.data import splits
from ccn_tasks.data.encoding import Encoder
from ccn_tasks.data.sample import Sample
from ccn_tasks.errors import InputError, quote
from ccn_tasks.model.distilling import distil
from ccn_tasks.model.ensemble import JUDGED_ROWS, train_ensemble
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.paper import train_paper
from ccn_tasks.model.targeting import target_means
from ccn_tasks.model.threads import one_thread
from ccn_tasks.model.training import Progress
from ccn_tasks.outcome.predictor import Members
from ccn_tasks.outcome.support import choose_support
from ccn_tasks.regression.propensity import fit_propensity
from ccn_tasks.regression.rows import Rows
from ccn_tasks.settings import Settings


def fit(sample: Sample, settings: Settings, progress: Progress = lambda steps: None) -> Fitted:
    """Train a model. `progress` is told of each few steps."""
    sample.check_sizes(least=4)  # a fold may hold fewer than a whole table must
    _check_outcome_type(sample, settings.outcome_type)
    device, generator = _device(settings.device), torch.Generator().manual_seed(settings.seed)
    encoder = Encoder.learn(sample.covariates)
    rows = _rows(sample, encoder, settings)
    study = {"roles": asdict(sample.roles), "outcome_sd": float(sample.y.std())} | sample.notes
    study["rows"] = dict(zip(sample.arms.names, np.bincount(sample.arm).tolist(), strict=True))
    effective = (np.bincount(rows.arm, rows.weight) ** 2 / np.bincount(rows.arm, rows.weight**2)).tolist()
    with one_thread(), torch.enable_grad():
        propensity = fit_propensity(rows)
        if settings.architecture == "paper":
            network = train_paper(rows, settings, generator, device, progress)
            members = Members(["paper"], [1.0], 1, effective)
            return Fitted(encoder, network.support, sample.arms, members, [network], propensity, settings, study)
        training, support = choose_support(rows.y, rows.x, rows.arm, settings.outcome_type)
        networks, weights = train_ensemble(rows, training, settings, generator, device, progress)
        for trained in networks:
            trained.support = support
        members = Members([trained.layout.recipe for trained in networks], weights.tolist(), rows.folds, effective)
        fitted = Fitted(encoder, support, sample.arms, members, networks, propensity, settings, study)
        target_means(fitted, rows.head(4 * JUDGED_ROWS))
        return distil(fitted, rows.x)


def _rows(sample: Sample, encoder: Encoder, settings: Settings) -> Rows:
    """Encoded and shuffled. Rows of one cluster or id share a fold, where there are enough of those."""
    order = np.random.default_rng(settings.seed).permutation(len(sample))
    arm, keys = sample.arm[order], sample.key[order]
    grouped = (sample.roles.cluster or sample.roles.id) and 2 * settings.members <= len(np.unique(keys)) < len(keys)
    fold = splits.folds(keys if grouped else order.astype(np.uint64), arm, settings.members, settings.seed)
    x = encoder.features(sample.covariates)[order]
    weight = sample.weight[order]
    return Rows(x, arm, sample.y[order], weight / weight.mean(), fold, len(sample.arms), settings.members)


def _check_outcome_type(sample: Sample, kind: str) -> None:
    if kind in ("positive", "count") and (sample.y < 0).any():
        raise InputError(f"A {kind} outcome cannot be negative, but {quote(sample.roles.outcome)} is in some rows.")
    if kind == "count" and (sample.y != sample.y.round()).any():
        raise InputError(f"A count must be a whole number, but {quote(sample.roles.outcome)} is not in some rows.")


def _device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError(f'device={quote(name)} needs a GPU that torch can use, but there is none. Use "auto".')
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
