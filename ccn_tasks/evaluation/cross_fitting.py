"""A policy evaluation without counterfactuals. Each row is judged by a model that was trained and tuned without it."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ccn_tasks.data import splits
from ccn_tasks.data.names import Header
from ccn_tasks.data.sample import Sample
from ccn_tasks.decision.allocation import choose, left_over, top_two
from ccn_tasks.decision.certainty import benefit_bounds, gain_margin
from ccn_tasks.decision.goal import Columns, Goal
from ccn_tasks.errors import InputError, quote
from ccn_tasks.evaluation import budgets, calibration, explanation, policy, sensitivity
from ccn_tasks.evaluation.estimates import Averager
from ccn_tasks.evaluation.held_out import HeldOut, hold_out, window
from ccn_tasks.evaluation.overlap import overlap
from ccn_tasks.evaluation.report import Evaluation
from ccn_tasks.evaluation.verdict import verdict
from ccn_tasks.model.fitted import Fitted
from ccn_tasks.model.fitting import fit
from ccn_tasks.model.threads import one_thread
from ccn_tasks.settings import Settings
from ccn_tasks.storage import to_json

LEAST_ROWS, LEAST_UNITS = 20, 8
COVERS = (
    "Each interval covers the average value of the fold policies, each learned without its own fold. A model fitted "
    "on all rows is a close relative of those policies, and usually a little better."
)


@dataclass(frozen=True)
class Fold:
    rows: np.ndarray  # positions in the sample
    held: HeldOut
    chances: np.ndarray
    plain: np.ndarray  # the baseline's CRPS and log score
    drivers: pd.DataFrame
    people: list[dict[str, Any]]
    outcome: str


def check(sample: Sample, goal: Goal, subgroups: Sequence[str] = ()) -> None:
    """Refuse before any training what could not be evaluated after it."""
    sample.check_sizes(LEAST_ROWS)
    if (units := len(np.unique(sample.key))) < LEAST_UNITS:
        column = quote(sample.roles.cluster or sample.roles.id)
        raise InputError(f"An evaluation needs at least {LEAST_UNITS} clusters, but {column} has {units}.")
    goal.realised(sample.arm, sample.y, Columns(sample.personal))
    _spare(sample, goal)
    for name in subgroups:
        Header(sample.covariates.columns).find(name, "a subgroup, which must be a covariate")


def judge_fold(model: Fitted, sample: Sample, held: np.ndarray, goal: Goal) -> Fold:
    """`model` was trained on the rows that are not `held`."""
    test, eps = sample[held], window(sample.y)
    with one_thread():
        chances = model.propensity.predict(model.encoder.features(test.covariates)).T
        found = hold_out(model, test, goal, eps, _grid(sample))
        plain = np.stack(calibration.baseline(sample[~held], test, eps))
        people = _people(model, test, goal, found.utilities)
        return Fold(
            np.flatnonzero(held),
            found,
            chances,
            plain,
            explanation.drivers(model, test, goal),
            people,
            model.support.describe(),
        )


def assemble(sample: Sample, goal: Goal, folds: list[Fold], subgroups: Sequence[str] = ()) -> Evaluation:
    """The metrics of docs/evaluation.md."""
    order, names = np.argsort(np.concatenate([fold.rows for fold in folds])), sample.arms.names
    held, average = HeldOut.joined([fold.held for fold in folds], order), Averager.of(sample.weight, sample.key)
    chances = _with_known(np.hstack([fold.chances for fold in folds])[:, order], sample.propensity)
    plain_crps, plain_log = np.hstack([fold.plain for fold in folds])[:, order]
    columns, inverse = Columns(sample.personal), policy.inverse_weights(sample, chances)
    realised = goal.realised(sample.arm, sample.y, columns)
    scores, outcome_scores = (
        policy.robust_scores(*pair, inverse) for pair in ((held.utilities, realised), (held.means, sample.y))
    )

    chosen, by_tree, fold_of = np.empty((3, len(sample)), int)
    stakes = sample.weight * (top_two(held.utilities)[2] if goal.budget is None else 1.0)
    spare = _spare(sample, goal)
    for at, fold in enumerate(folds):
        rows, costs = fold.rows, None if spare is None else goal.prices(Columns(sample[fold.rows].personal))
        share = None if costs is None or spare is None else costs.min(0).sum() + spare * len(rows) / len(sample)
        chosen[rows], fold_of[rows] = choose(fold.held.utilities, costs, share), at
        by_tree[rows] = explanation.Tree(sample[rows], chosen[rows], stakes[rows]).labels

    found = policy.values(scores, chosen, realised, names, average)
    drivers = pd.concat([fold.drivers for fold in folds]).groupby(level=0).mean().sort_values("shift", ascending=False)
    tree, blind = explanation.Tree(sample, chosen, stakes), explanation.Tree(sample, ~held.supported, sample.weight)
    judged = {"crps": held.crps, "baseline_crps": plain_crps, "crps_gain": plain_crps - held.crps}
    judged |= {"log_score": held.log_score, "baseline_log_score": plain_log}
    found |= {
        "interval_covers": COVERS,
        "calibration": calibration.by_arm(sample, held.pit, judged),
        "overlap": overlap(sample, chances, inverse, held.supported, average),
        "unsupported_groups": [
            rule for rule in blind.rules(["supported", "unsupported"]) if rule["then"] == "unsupported"
        ],
        "sensitivity": sensitivity.overturning(held.tails, chosen, realised, inverse, average),
        "drivers": [{"covariate": name, **row} for name, row in drivers.iterrows()],
        "tree": {
            "rules": tree.rules(names),
            "agreement": average.mean(tree.labels == chosen),
            "value_given_up": average.interval(policy.along(scores, chosen) - policy.along(scores, by_tree)),
        },
        "average_effect": None,
        "quantile_effects": None,
        "subgroup_effects": None,
        "budget": None,
    }
    if (reference := sample.arms.reference) is not None:
        found["average_effect"] = policy.effects(outcome_scores, sample, reference, average)
        found["quantile_effects"] = policy.quantile_effects(
            sample, reference, inverse, held.cdfs, _grid(sample), average
        )
        header = Header(sample.covariates.columns)
        chosen_columns = [sample.covariates[header.find(name, "a subgroup")] for name in subgroups or drivers.index[:3]]
        found["subgroup_effects"] = [
            group
            for column in chosen_columns
            for group in policy.subgroup_effects(outcome_scores, sample, reference, column, average)
        ]
    if goal.costs or reference is not None:
        costs = (goal if goal.costs else Goal.of(sample.arms, budget=0)).prices(columns)
        curve = budgets.gain_curve(held.utilities, costs, scores, outcome_scores, fold_of, average)
        found["budget"] = curve and curve | {"cap": goal.budget, "spent": policy.along(costs, chosen).sum()}
    found["study"] = (
        sample.notes
        | goal.describe()
        | {
            "rows": len(sample),
            "units": int(average.unit.max()) + 1,
            "folds": len(folds),
            "treatment": sample.roles.treatment,
            "outcome": sample.roles.outcome,
            "outcome_type": folds[0].outcome,
            "reference": None if reference is None else names[reference],
            "covariates": list(sample.covariates),
        }
    )
    return Evaluation(
        json.loads(to_json({"verdict": verdict(found)} | found)), max(folds, key=lambda f: len(f.rows)).people
    )


def _in_turn(jobs: list[Callable[[], Fold]]) -> list[Fold]:
    return [job() for job in jobs]


def evaluate(
    sample: Sample,
    goal: Goal,
    settings: Settings,
    subgroups: Sequence[str] = (),
    run: Callable[[list[Callable[[], Fold]]], Iterable[Fold]] = _in_turn,
) -> Evaluation:
    """Train a model for each fold, and judge them. `run` may run the folds side by side."""
    check(sample, goal, subgroups)
    masks = (splits.held_out(sample.key, repetition, settings.seed) for repetition in range(splits.FOLDS))
    # With few clusters, a fold may have no rows.
    folds = run([partial(_fit_and_judge, sample, held, goal, settings) for held in masks if held.any()])
    return assemble(sample, goal, list(folds), subgroups)


def _fit_and_judge(sample: Sample, held: np.ndarray, goal: Goal, settings: Settings) -> Fold:
    return judge_fold(fit(sample[~held], settings), sample, held, goal)


def _grid(sample: Sample) -> np.ndarray:
    return np.unique(np.quantile(sample.y, [0.02, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.98], method="lower"))


def _spare(sample: Sample, goal: Goal) -> float | None:
    if goal.costs is None:
        return None
    least = goal.prices(Columns(sample.personal)).min(0).sum()
    return None if goal.budget is None else left_over(goal.budget, least)


def _with_known(fitted: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """Known propensities, with the fitted ones sharing out whatever is left for the other arms."""
    if known is None:
        return fitted
    unknown = np.where(np.isnan(known.T), fitted, 0)
    return np.where(
        np.isnan(known.T), (1 - np.nansum(known, 1)) * unknown / np.maximum(unknown.sum(0), 1e-300), known.T
    )


def _people(model: Fitted, test: Sample, goal: Goal, utilities: np.ndarray) -> list[dict[str, Any]]:
    """Four rows, spread from one end of the gain between the first and last arms to the other."""
    ranked = np.argsort(utilities[-1] - utilities[0], kind="stable")
    rows = ranked[np.unique((np.array([0.03, 0.35, 0.65, 0.97]) * len(test)).astype(int))]
    few, (best, second, gain) = test[rows], top_two(utilities[:, rows])
    outcomes, columns = list(model.ensemble.predict(few.covariates).values()), Columns(few.personal)
    margin = gain_margin(goal, outcomes, columns, model.ensemble.members, best, second)
    low, high = benefit_bounds(goal, outcomes, columns, best, second)
    tail = np.clip(0.05 * np.mean(test.y != np.median(test.y)), 5e-4, 0.005)
    start, stop = np.min([o.quantile(0.005) for o in outcomes], 0), np.max([o.quantile(1 - tail) for o in outcomes], 0)
    pad = 0.05 * (stop - start) + 1e-3 * test.y.std()
    grid = np.linspace(start - pad, stop + pad, 200)
    cdfs, names = np.stack([outcome.cdf(grid) for outcome in outcomes]), test.arms.names
    return [
        {"row": few.covariates.index[at], "best": names[best[at]], "second": names[second[at]], "grid": grid[:, at]}
        | {"gain": {"estimate": gain[at], "low": gain[at] - margin[at], "high": gain[at] + margin[at]}}
        | {"benefit": (low[at], high[at]), "cdfs": dict(zip(names, cdfs[..., at], strict=True))}
        for at in range(len(rows))
    ]
