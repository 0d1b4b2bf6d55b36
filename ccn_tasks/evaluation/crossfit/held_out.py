"""What a model says of rows that it never saw. Everything in a policy evaluation is built from this."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np

from ccn_tasks.arrays import NUMPY
from ccn_tasks.data.study import follow_up
from ccn_tasks.data.study.sample import Sample
from ccn_tasks.decision.engines.batch import blocks
from ccn_tasks.decision.engines.certainty import spread_out
from ccn_tasks.decision.expressions.columns import Columns, levels_of
from ccn_tasks.decision.goal import Goal, means_of
from ccn_tasks.decision.support import choosable, on_open_arms
from ccn_tasks.evaluation.estimates import calibration
from ccn_tasks.evaluation.estimates.confounding import tails
from ccn_tasks.evaluation.estimates.policy import along
from ccn_tasks.evaluation.estimates.remainder import Nodes, PayoffRanks
from ccn_tasks.evaluation.estimates.times.censoring import Censoring, Spread, known_outcomes
from ccn_tasks.outcome.copula import pair_cdf
from ccn_tasks.outcome.distributions import Distribution
from ccn_tasks.outcome.predictor import Predictor
from ccn_tasks.outcome.restricting import restricted

GRID_LEVELS = (0.02, 0.05, 0.1, 0.175, 0.25, 0.375, 0.5, 0.625, 0.75, 0.9, 0.97, 1.0)
TIME_LEVELS = np.linspace(0, 1, 41)


@dataclass(frozen=True)
class HeldOut:
    """The last axis of every field is the rows. The first is the arms, where there is another.

    A field that was not called for is empty. What was seen of a censored time is a score, as `censoring` explains.
    """

    means: np.ndarray
    supported: np.ndarray
    pit: np.ndarray  # (levels, rows), as `calibration.ranks_below` gives them
    crps: np.ndarray
    log_score: np.ndarray
    utilities: np.ndarray
    costs: np.ndarray
    open: np.ndarray
    choosable: np.ndarray  # by our policy: the open arms, less any doses that are unsupported
    realised: np.ndarray  # the utility and the cost that each row had, as `Goal.observed` gives them
    realised_cost: np.ndarray
    y: np.ndarray
    squares: np.ndarray  # of its residual
    cdfs: np.ndarray  # (arms, grid, rows)
    untaken_cdfs: np.ndarray  # as `cdfs`, but of also not taking the treatment, if the arm is an offer
    seen_cdf: np.ndarray  # (grid, rows): whether a censored time was at or below each point
    tails: np.ndarray  # of each arm's utility, as `tails.tails` gives them
    outcome_tails: np.ndarray  # empty where the utility is the outcome
    tilted: np.ndarray  # (signs, strengths, rows): the utility's residual, as `tails.tilt` weighs it
    outcome_tilted: np.ndarray
    nodes: np.ndarray  # if the utility weighs risk, each arm's `Nodes.table`
    payoff_pit: np.ndarray  # as `pit`, of the utility's payoff, if that weighs risk and reads further outcomes
    further_means: np.ndarray  # these three have the further outcomes first, and zeros for a score that a row lacks
    further_pit: np.ndarray
    further_crps: np.ndarray

    @classmethod
    def joined(cls, parts: list["HeldOut"], order: np.ndarray | slice = slice(None)) -> "HeldOut":
        return cls(*(np.concatenate([getattr(part, f.name) for part in parts], -1)[..., order] for f in fields(cls)))


def window(y: np.ndarray) -> float:
    """The half-width of the window in the log score: an eighth of the outcome's spread, in any units."""
    return float(y.std()) / 8


def cdf_grid(sample: Sample) -> np.ndarray:
    """Where CDFs are kept. Levels of the distinct values reach the tail of an outcome that is mostly one value."""
    y = known_outcomes(sample)
    if sample.horizon is not None:
        return np.unique([*np.quantile(y, TIME_LEVELS, method="inverted_cdf"), *round_times(sample), sample.horizon])
    return np.unique([np.quantile(each, GRID_LEVELS, method="inverted_cdf") for each in (y, np.unique(y))])


def round_times(sample: Sample) -> np.ndarray:
    """A few times that are easy to read, spread over the follow-up."""
    assert sample.horizon is not None
    start = 0.0 if sample.entry is None else sample.entry.min()
    span = sample.horizon - start
    unit = 10 ** np.floor(np.log10(span / 3))
    step = next(size * unit for size in (5, 2, 1) if span >= 3 * size * unit * (1 - 1e-12))
    multiples = np.arange(1 + int(start / step), 1 + int(sample.horizon / step + 1e-9))
    return np.minimum(step * multiples, sample.horizon).round(12)


def within_reach(test: Sample, *models: Predictor) -> Sample:
    """Rows of censored times, with a horizon that both their own follow-up and these models' reach."""
    if test.event is None:
        return test
    reached = [model.support.horizon or np.inf for model in models]
    return replace(test, horizon=min(follow_up.reach(test.y, test.event, test.arm), *reached))


def hold_out(
    model: Predictor,
    test: Sample,
    goal: Goal | None,
    eps: float,
    grid: np.ndarray | None = None,
    censoring: Censoring | None = None,
) -> HeldOut:
    """With no goal, only the distributions are scored. With no grid, a goal adds what was expected and what was had.

    Censored times are judged up to the rows' horizon. Their `censoring` is learned from these rows, unless given.
    A dose is scored as it is, unless there is a goal, for which each outcome must be that at its arm's dose.
    """
    parts = []
    rng = np.random.default_rng(test.key[:1].tolist())
    goal = goal and goal.within(test.horizon)
    censoring = censoring or Censoring.of(test)
    for outcomes, columns, supported in _blocks(model, test, None if goal else test.dose):
        rows = np.asarray(columns.positions)
        arm = test.arm[rows]
        y = test.y[rows]
        followed = censoring and censoring[rows]
        block = {field.name: np.empty((0, len(y))) for field in fields(HeldOut)}
        block |= {"means": np.stack([outcome.mean() for outcome in outcomes]), "supported": np.all(supported, 0)}
        block |= _scored(outcomes, arm, y, eps, rng, followed)
        if goal is not None:
            prospects = goal.prospects(outcomes, columns)
            block["choosable"] = choosable(NUMPY, goal.arms, supported, prospects.open)
            block["supported"] = on_open_arms(supported, block["choosable"])
            # A closed arm may have no utility or cost. No policy gives it, so any number will do.
            block |= {name: np.nan_to_num(each, posinf=0, neginf=0) for name, each in prospects._asdict().items()}
            seen = _seen(outcomes, arm, y, followed)
            values = {at: np.broadcast_to(each[rows], seen.values.shape) for at, each in test.outcomes.items()}
            values[0] = seen.values
            utility, cost = goal.observed(outcomes, arm, values, columns)
            block |= {"y": seen.mean(seen.values), "realised": seen.mean(utility), "realised_cost": seen.mean(cost)}
        if goal is not None and grid is not None:
            block["cdfs"] = np.stack([outcome.cdf(grid[:, None]) for outcome in outcomes]).astype(np.float32)
            if test.roles.received:
                block["untaken_cdfs"] = np.stack(list(map(_untaken, outcomes, block["cdfs"]))).astype(np.float32)
            if followed:
                block["seen_cdf"] = np.stack([seen.mean(seen.values <= point) for point in grid]).astype(np.float32)
            block |= _tails(goal, outcomes, columns)
            if goal.weighs_risk:
                block |= _risk(goal, outcomes, columns, arm, seen, values)
            if test.further is not None:
                block |= _further(outcomes, arm, test.further[rows].T, rng)
            residuals = seen.values - along(block["means"], arm)
            block["squares"] = seen.mean(residuals**2)
            block["tilted"] = _tilted(seen, utility - along(block["utilities"], arm), block["tails"], arm)
            if block["outcome_tails"].size:
                block["outcome_tilted"] = _tilted(seen, residuals, block["outcome_tails"], arm)
        parts.append(HeldOut(**block))
    return HeldOut.joined(parts)


def _blocks(
    model: Predictor, test: Sample, dose: np.ndarray | None
) -> Iterator[tuple[list[Distribution], Columns, np.ndarray]]:
    """A censored row is spread over many values, so fewer are taken at once."""
    personal = Columns(test.personal, levels={**levels_of(model.encoder), **test.levels})
    for outcomes, columns, supported in blocks(model, model.encoder.cells(test.covariates), personal, dose):
        if test.horizon is None:
            yield outcomes, columns, supported
            continue
        outcomes = [Distribution(restricted(each.members, test.horizon), each.share) for each in outcomes]
        for rows in outcomes[0].blocks(100):
            yield [outcome[rows] for outcome in outcomes], columns.part(rows), supported[:, rows]


def _scored(
    outcomes: list[Distribution],
    arm: np.ndarray,
    y: np.ndarray,
    eps: float,
    rng: np.random.Generator,
    censoring: Censoring | None,
) -> dict[str, np.ndarray]:
    below = np.empty((len(calibration.LEVELS) + bool(censoring), len(y)), np.float32)
    crps, log_score = np.empty((2, len(y)))
    for at in np.unique(arm):
        rows = arm == at
        outcome = outcomes[at][rows]
        followed = censoring and censoring[rows]
        below[:, rows] = calibration.ranks_below(outcome, y[rows], rng, followed)
        crps[rows] = calibration.crps(outcome, y[rows], followed)
        log_score[rows] = calibration.log_score(outcome, y[rows], eps, followed)
    return {"pit": below, "crps": crps, "log_score": log_score}


def _further(
    outcomes: list[Distribution], arm: np.ndarray, further: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    pit = np.zeros((len(further), len(calibration.LEVELS), len(arm)), np.float32)
    crps = np.zeros(further.shape)
    for at, y in enumerate(further):
        known = ~np.isnan(y)
        scores = _scored([each.margin(at + 1)[known] for each in outcomes], arm[known], y[known], 1.0, rng, None)
        pit[at][:, known] = scores["pit"]
        crps[at, known] = scores["crps"]
    return {"further_means": means_of(outcomes)[1:], "further_pit": pit, "further_crps": crps}


def _untaken(outcome: Distribution, cdf: np.ndarray) -> np.ndarray:
    return pair_cdf(NUMPY, cdf.astype(float), 1 - outcome.margin(-1).mean(), outcome.law.correlation[0, -1])


def _risk(
    goal: Goal,
    outcomes: list[Distribution],
    columns: Columns,
    arm: np.ndarray,
    seen: Spread,
    values: dict[int, np.ndarray],
) -> dict[str, np.ndarray]:
    pairs = list(zip(goal.utilities, outcomes, strict=True))
    if not any(any(utility.outcomes) for utility in goal.utilities):  # they read only the first outcome
        return {"nodes": np.stack([Nodes.table(utility, outcome, columns) for utility, outcome in pairs])}
    ranks = [PayoffRanks.of(utility, outcome, columns) for utility, outcome in pairs]
    below = [[seen.mean(level) for level in each.below(values)] for each in ranks]
    return {"nodes": np.stack([each.table for each in ranks]), "payoff_pit": np.choose(arm, np.array(below))}


def _seen(outcomes: list[Distribution], arm: np.ndarray, y: np.ndarray, censoring: Censoring | None) -> Spread:
    if censoring is None:
        return Spread(y[None], np.ones((1, len(y))))
    by_arm = [censoring[arm == at].spread(outcomes[at][arm == at]) for at in np.unique(arm)]
    order = np.argsort(np.argsort(arm, kind="stable"))
    return Spread(*(np.hstack(parts)[:, order] for parts in zip(*by_arm, strict=True)))


def _tilted(seen: Spread, residuals: np.ndarray, by_arm: np.ndarray, arm: np.ndarray) -> np.ndarray:
    cuts = by_arm[arm, :, 0, :, np.arange(len(arm))].transpose(1, 2, 0)
    return np.array(
        [
            [
                seen.mean(tails.tilt(residuals, cut, strength, sign))
                for cut, strength in zip(side, tails.STRENGTHS, strict=True)
            ]
            for side, sign in zip(cuts, tails.SIGNS, strict=True)
        ]
    )


def _tails(goal: Goal, outcomes: list[Distribution], columns: Columns) -> dict[str, np.ndarray]:
    parts = list(outcomes[0].blocks(tails.NODES * len(outcomes)))
    spreads = {"tails": (spread_out(goal, outcomes, columns, rows, tails.NODES) for rows in parts)}
    if any(str(utility) != "y" for utility in goal.utilities):
        spreads["outcome_tails"] = ([outcome[rows].nodes(tails.NODES) for outcome in outcomes] for rows in parts)
    return {
        name: np.concatenate([np.stack([tails.tails(*nodes) for nodes in part]) for part in spread], -1)
        for name, spread in spreads.items()
    }
