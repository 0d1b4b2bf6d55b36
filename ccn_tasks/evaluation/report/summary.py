"""The report's first screen: what the recommendation is worth, what it costs, how sure it is, and one picture."""

from ccn_tasks.evaluation.report import roll_outs
from ccn_tasks.evaluation.report.blocks import Picture, Tile
from ccn_tasks.evaluation.report.names import Metrics, Names
from ccn_tasks.evaluation.report.numbers import amount, decimals, parts
from ccn_tasks.evaluation.report.verdict import confounding, terms, values_policies
from ccn_tasks.intervals import Interval

_IN_BRIEF = {  # why a recommendation is withheld
    "design": "it depends on the design",
    "earlier_trends": "earlier trends differ",
    "chance": "the gain could be chance",
    "targeting": "targeting may add nothing",
    "reach": "too few could have had it",
    "cost": "the gain is before costs",
    "practice": "current practice does better",
}


def lead(metrics: Metrics, names: Names) -> str:
    """Return the line below the report's recommended action, which introduces the gain or states the finding."""
    if not values_policies(metrics):
        return metrics["verdict"]["finding"]
    best = metrics["recommendation"]
    gain = f"{names.gain} over {names.baseline(best['against'])}"
    gain += "" if best["spent"] is None else ", and the cost"
    return (
        f"The {gain}:" if best["clear"] else f"The best option: {names.policy(best['kind'], best['name'])}. Its {gain}:"
    )


def tiles(metrics: Metrics, names: Names) -> list[Tile]:
    """Return the report's headline numbers (gain, cost and certainty), or none if no policy is valued."""
    if not values_policies(metrics):
        return []
    best = metrics["recommendation"]
    total = [_gain(f"In total, for {best['people']:,} {names.people}", best["total"])] * metrics["study"]["adds_up"]
    return [*total, _gain(f"For each {names.person}", best["gain"]), _cost(best, names), _certainty(metrics)]


def picture(metrics: Metrics) -> Picture:
    """Return the report's top figure: each option's gain, or else the event study, incidence or propensities."""
    if values_policies(metrics):
        return Picture("options", "What each option gains")
    if not metrics["recommendation"]:
        return roll_outs.PICTURE
    if metrics["verdict"]["comparable"]:
        return Picture("incidence", "The cumulative incidence of each cause under each arm")
    return Picture("propensities", "Each arm's probability, among those who got it and those who did not")


def points(metrics: Metrics) -> list[str]:
    """Return the key sentences that are shown below the report's top figure."""
    verdict = metrics["verdict"]
    return [verdict["finding"], verdict["choice"]] * values_policies(metrics) + verdict["points"]


def small_print(metrics: Metrics, names: Names) -> str:
    """Return the summary's small print: the assumptions, and the confounding that would overturn the findings."""
    return " ".join(
        [*terms(metrics, names), *(confounding(metrics, names) if metrics["verdict"]["comparable"] else ())]
    )


def _gain(name: str, gain: Interval) -> Tile:
    estimate, limits = parts(gain, decimals([gain]))
    return Tile(name, estimate, limits and f"95%: {limits}")


def _cost(best: Metrics, names: Names) -> Tile:
    if best["spent"] is None:
        return Tile("Cost", "Not given", "" if names.utilities <= {"y", "-y"} else "beyond any in the utility")
    return Tile("Cost", amount(best["spent"]), "in total" if names.study["budget"] is None else f"of {names.budget}")


def _certainty(metrics: Metrics) -> Tile:
    best = metrics["recommendation"]
    if not best["clear"]:
        return Tile("How sure", "Not shown", _IN_BRIEF[best["withheld"]])
    warnings = sum(not check["passed"] for check in metrics["verdict"]["checks"])
    caveat = f", with {warnings} warning{'s' * (warnings > 1)}" if warnings else ""
    return Tile("How sure", "Clear", f"beyond chance{caveat}")
