"""Studies whose treatment does nothing, for every allowed combination of treatment, response and identification.

Each is confounded, so a design's correction that fails to reach some part of the fit or the evaluation shows as an
effect. `python -m benchmarks placebo` runs each combination with small clusters and with large ones.
"""

import warnings
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.special import expit

from benchmarks.markdown import grid
from ccn_tasks import FCCN
from ccn_tasks.errors import InputError

SEED = 1000  # of the published run. Lower ones are for development
ROWS = 2400
CLUSTER_SIZES = (3, 30)
TAIL = 0.2  # of the CVaR
ALLOWED_BIAS = 0.2  # of the unadjusted difference
ROUNDS = 8  # the most seeds that a combination gets
EVALUATED = {"steps": 20, "members": 2}  # an evaluation trains five models, so these are smaller than the default
RESPONSES = {
    "two arms": ("observed", "censored", "late entry"),
    "three arms": ("observed", "censored", "late entry"),
    "offer": ("observed", "censored"),
    "dose": ("observed",),
}
RARER = (("two arms", "competing"), ("two arms", "ordered"), ("amount", "observed"), ("dose", "censored"))
LEVELS = {
    "observational": ("row", "cluster", "both"),
    "randomised": ("row", "cluster", "both"),
    "recorded": ("row", "cluster", "both"),
    "within": ("row", "both"),
}


class Combination(NamedTuple):
    treatment: str
    response: str
    identification: str
    level: str  # at which the arms are given


COMBINATIONS = [
    Combination(treatment, response, identification, level)
    for (treatment, responses), (identification, levels) in product(RESPONSES.items(), LEVELS.items())
    for response, level in product(responses, levels)
    if (treatment, identification) != ("dose", "recorded")
]
# Each of the rarer treatments and responses meets each identification, with the treatment given by row.
COMBINATIONS += [Combination(*pair, identification, "row") for pair in RARER for identification in LEVELS]
COMBINATIONS += [Combination("dose", "observed", "recorded", level) for level in LEVELS["recorded"]]
COMBINATIONS += [Combination("two arms", "observed", "roll-out", "row")]


class Study(NamedTuple):
    table: pd.DataFrame
    roles: dict[str, Any]
    truth: np.ndarray  # each row's outcome as it would be with no censoring, up to any horizon


def study(combination: Combination, size: int, seed: int, rows: int = ROWS) -> Study:
    """A row's outcome follows its own covariate x, its cluster's covariate c, its cluster's level, and a hidden u.

    Under "both", half of the clusters get their treatment whole. Of three arms, whole clusters get the last,
    and the rows of the others get the first two.
    """
    treatment, response, identification, level = combination
    rng = np.random.default_rng([seed, size, COMBINATIONS.index(combination)])
    if identification == "roll-out":
        return _roll_out(min(size + 1, 8), rows, rng)
    clusters = rows // size
    cluster = np.repeat(np.arange(clusters), size)
    x, z, noise = rng.normal(size=(3, len(cluster)))
    hidden = rng.normal(size=clusters)[cluster]
    c = rng.choice([-1.0, 1.0], clusters)[cluster]
    wholly = {"row": 0, "cluster": 1, "both": 0.5 * (treatment != "three arms")}[level]
    is_whole = (rng.random(clusters) < wholly)[cluster]
    u = np.where(is_whole, rng.normal(size=clusters)[cluster], rng.normal(size=len(cluster)))

    # What the treatment follows, where it is given by row and where it is given to a whole cluster.
    by_row, by_cluster = {
        "observational": (x + 0.5 * c, 1.2 * c),
        "randomised": (1.2 * (hidden if level == "row" else c), 1.2 * c),
        "recorded": (u + 0.5 * x, 1.2 * u),
        "within": (1.2 * hidden + x, 1.2 * hidden),
    }[identification]
    lean = np.where(is_whole, by_cluster, by_row)
    confounds_by_level = identification == "within" or (identification, level) == ("randomised", "row")
    y = x + 0.3 * x**2 + c + (1.5 if confounds_by_level else 0.5) * hidden + noise
    y += 1.5 * u * (identification == "recorded")

    table = pd.DataFrame({"site": [f"s{each}" for each in cluster], "x": x, "z": z, "c": c})
    roles: dict[str, Any] = {"cluster": "site", "design": identification}
    draw = np.where(is_whole, rng.random(clusters)[cluster], rng.random(len(cluster)))
    if treatment == "dose":
        table["t"] = 10 * expit(0.5 * (lean + np.log(draw / (1 - draw))))
        roles["dose"] = True
        if identification == "recorded":
            table["p"] = draw * (1 - draw) / (table["t"] * (10 - table["t"]))
            roles |= {"design": "auto", "propensity": "p"}
    else:
        chance = 0.05 + 0.9 * expit(lean)
        chances = np.stack([1 - chance, chance] if treatment != "three arms" else [1 - chance, chance / 2, chance / 2])
        table["t"] = (draw > chances.cumsum(0)[:-1]).sum(0)
        if (treatment, level) == ("three arms", "both"):
            last = expit(c - 0.7)
            chances = np.stack([(1 - last) * (1 - chance), (1 - last) * chance, last])
            table["t"] = np.where(rng.random(clusters)[cluster] < last, 2, draw < chance)
        if identification == "recorded":
            table[[f"p{arm}" for arm in range(len(chances))]] = chances.T
            roles |= {"design": "auto", "propensity": [f"{arm}:p{arm}" for arm in range(len(chances))]}
    if identification == "randomised" and level != "row":
        roles["allow"] = ["c"]
    if treatment == "offer":
        table["took"] = 1 * (rng.random(len(y)) < expit(3 * table["t"] - 2 + 0.5 * noise))
        roles["received"] = "took"
    if treatment == "amount":
        table["took"] = np.maximum(0, 20 * table["t"] + 5 * noise + rng.normal(0, 5, len(y)))
        roles["received"] = "took"
    return _seen(table, roles, y, response, rng)


def _roll_out(periods: int, rows: int, rng: np.random.Generator) -> Study:
    """Units with a high level or a steep trend start more often."""
    x, level = rng.normal(size=(2, rows // periods))
    start = np.where(rng.random(len(x)) < expit(x + level), rng.integers(1, periods, len(x)), periods)
    unit, period = np.divmod(np.arange(len(x) * periods), periods)
    y = level[unit] + 2 * period / periods * x[unit] + rng.normal(0, 0.3, periods)[period] + rng.normal(size=len(unit))
    table = pd.DataFrame({"site": unit, "period": period, "x": x[unit], "t": 1 * (period >= start[unit]), "y": y})
    return Study(table, {"cluster": "site", "time": "period"}, y)


def _seen(table: pd.DataFrame, roles: dict[str, Any], y: np.ndarray, response: str, rng: np.random.Generator) -> Study:
    if response == "observed":
        return Study(table.assign(y=y), roles, y)
    if response == "ordered":
        labels = pd.qcut(y, 7, list("ABCDEFG"))
        return Study(table.assign(y=labels), roles, 1.0 + labels.codes)
    time = 20 * np.exp(0.3 * y)
    entry = np.maximum(rng.uniform(-8, 16, len(y)), 0) * (response == "late entry")
    left = entry + rng.uniform(5, 150, len(y))
    table = table.assign(y=np.minimum(time, left), ended=1 * (time <= left))
    roles = roles | {"event": "ended", "horizon": 45}
    if response == "competing":
        other = rng.exponential(60 * np.exp(0.3 * table["x"]))
        table = table.assign(y=np.minimum(table["y"], other), ended=np.where(other < table["y"], 2, table["ended"]))
        time = np.where(other < time, np.inf, time)
        roles["cause"] = 1
    if response == "late entry":
        table["entry"] = entry
        roles["entry"] = "entry"
    return Study(table[time > entry], roles, np.minimum(time, 45)[time > entry])


def fitted(case: Study, **settings: Any) -> dict[str, tuple[float, float]]:
    """For a mean, a chance and a CVaR: the fit's average effect, and the unadjusted difference.

    They are of the second arm against the first and, with three arms, of the third too. Doses are 3 and 7.
    """
    table, roles, truth = case
    doses = [3, 7] if "dose" in roles else None
    arm = table["t"].to_numpy()
    if doses:
        arm = np.select([table["t"].between(dose - 1, dose + 1) for dose in doses], [0, 1], -1)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = FCCN(**settings).fit(table, "t", "y", **roles)
    cut = np.median(truth)
    levels = np.linspace(0, TAIL, 21)[1::2, None]

    def summaries(at: int, outcome: Any) -> np.ndarray:
        own = truth[arm == at]
        quantiles = np.fmin(outcome.quantile(levels), roles.get("horizon", np.inf))
        ours = [outcome.mean().mean(), 1 - outcome.cdf(cut).mean(), quantiles.mean()]
        return np.array([ours, [own.mean(), np.mean(own > cut), np.quantile(own, levels).mean()]])

    first, *others = (summaries(at, each) for at, each in enumerate(model.predict(table, doses=doses).values()))
    return {
        f"{name} {at}": tuple((each - first)[:, column])
        for at, each in enumerate(others, 1)
        for column, name in enumerate(("mean", "chance", "CVaR"))
    }


def evaluated(case: Study, **settings: Any) -> dict[str, list[dict[str, float]]]:
    """The evaluation's intervals that should hold zero, by kind."""
    table, roles, _ = case
    doses = [3, 5, 7] if "dose" in roles else None
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        metrics = FCCN(**settings).evaluate(table, "t", "y", doses=doses, **roles).metrics
    return {
        "average effect": list(metrics["average_effect"].values()),
        "effect on the treated": list(metrics["effect_on_treated"].values()),
        "effect on a chance": [cuts[len(cuts) // 2] for cuts in metrics["chance_effects"].values()],
        "effect on a quantile": [each["0.25"] for each in metrics["quantile_effects"].values() if "0.25" in each],
        "effect on compliers": list((metrics["complier_effect"] or {}).values()),
        "the policy's gain": [metrics["advantage_over"][metrics["study"]["reference"]]],
    }


def measure(combination: Combination, size: int, seed: int) -> dict[str, Any]:
    """One study's results, as `table` takes them. Only the first seed's studies are evaluated."""
    case = study(combination, size, seed)
    result = combination._asdict() | {"size": size, "fit": {}, "held": {}}
    try:
        result["fit"] = fitted(case)
    except InputError:  # now and then an honest trial fails the test of balance
        return result
    if seed == SEED:
        for kind, intervals in evaluated(case, **EVALUATED).items():
            result["held"][kind] = [bool(each["low"] <= 0 <= each["high"]) for each in intervals]
    return result


def run(pool: Parallel) -> list[dict[str, Any]]:
    """Two studies cannot tell bias from chance. So a combination gets further seeds for as long as it looks biased."""
    results: list[dict[str, Any]] = []
    combinations = COMBINATIONS
    for seed in range(SEED, SEED + ROUNDS):
        results += pool(delayed(measure)(each, size, seed) for each in combinations for size in CLUSTER_SIZES)
        bias = biases(results)
        combinations = [Combination(*each) for each in bias.index[bias > ALLOWED_BIAS]]
    return results


def biases(results: list[dict[str, Any]]) -> pd.Series:
    """For each combination, the largest share of an unadjusted difference that its fits keep, on average."""
    keys = list(Combination._fields)
    fits = pd.DataFrame(
        {key: each[key] for key in keys} | {"what": what, "ours": ours, "unadjusted": unadjusted}
        for each in results
        for what, (ours, unadjusted) in each["fit"].items()
    )
    means = fits.groupby([*keys, "what"])[["ours", "unadjusted"]].mean()
    return (means["ours"] / means["unadjusted"]).abs().groupby(keys).max()


def table(results: list[dict[str, Any]]) -> str:
    """For each identification: the fits' largest bias, and the share of the intervals that held, by level."""
    bias = biases(results)
    held = pd.DataFrame(
        {key: each[key] for key in Combination._fields} | {"held": one}
        for each in results
        for by_kind in each["held"].values()
        for one in by_kind
    )
    rows = []
    for name, own in held.groupby("identification"):
        shares = own.groupby("level")["held"].mean()
        worst = bias.xs(name, level="identification")
        was_refused = [not each["fit"] for each in results if each["identification"] == name]
        rows.append(
            {"Identification": name, "Combinations": len(worst), "Studies": len(was_refused)}
            | {"Refused": sum(was_refused), "Biased": int((worst > ALLOWED_BIAS).sum())}
            | {"Largest bias": f"{worst.max():.2f}", "Intervals that held": f"{own['held'].mean():.1%}"}
            | {f"by {level}": f"{shares[level]:.0%}" if level in shares else "" for level in LEVELS["observational"]}
        )
    return grid(rows)
