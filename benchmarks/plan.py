"""Which methods run on which sets. A run is a set, a case (or a number of repetitions) and a method."""

from typing import Any

from benchmarks import contests, real_tables
from benchmarks.accuracy import PEERS
from benchmarks.outside import SWEPT
from benchmarks.simulations import SIZES
from benchmarks.variants import OURS

Run = tuple[str, Any, str]

PLANTED = (*real_tables.UCI, *real_tables.RDATASETS)
SIMULATED = dict.fromkeys(SIZES, 10) | {"confounders": 5, "noise": 5, "large": 1}
COVERAGE_SETS, NETWORK_COVERAGE_SETS = 80, 6
# Each part, and where it should matter most.
ABLATION = {
    "no baseline": ("planted", "computers"),
    "no level scores": ("stores", 3),
    "no terms in e": ("acic2017", 22),
    "no Wass-loss": ("acic2017", 22),
    "no exponential unit": ("ihdp", 10),
    "no sparse recipe": ("ihdp", 10),
    "no linear recipe": ("dense", 3),
    "no sharp recipe": ("steps", 3),
    "no smooth recipe": ("edu", 1),
    "no restart of the mixture": ("modes", 3),
    "no flattening of effects": ("null", 10),
    "no calibration of widths": ("small", 10),
    "no doubly robust step": ("confounders", 5),
}


def planted() -> list[Run]:
    return [("planted", name, method) for name in PLANTED for method in (OURS, "lightgbm", "r-learner")]


def sweep() -> list[Run]:
    names = real_tables.small_tables(SWEPT, half=1)
    return [("sweep", name, method) for name in names for method in (OURS, "quantile forest")]


def contest() -> list[Run]:
    runs = [("acic2017", setting, method) for setting in contests.ACIC_2017 for method in (OURS, "ccn", "bcf")]
    return runs + [(name, number, OURS) for name in ("psid", "cps", "acic2016") for number in range(10)]


def intervals() -> list[Run]:
    return [("evaluated", setting, OURS) for setting in contests.ACIC_2017_EVALUATED]


def paper() -> list[Run]:
    runs = [("ihdp-official", 50, OURS), ("ihdp-official", 4, OURS), ("ihdp-official", 4, "paper")]
    runs += [("ihdp", 10, method) for method in (OURS, *PEERS, "policy tree")]
    return runs + [("edu", 5, method) for method in (OURS, *PEERS)]


def simulations() -> list[Run]:
    return [(name, count, method) for name, count in SIMULATED.items() if name != "stores" for method in (OURS, *PEERS)]


def ablation() -> list[Run]:
    return [(*where, method) for part, where in ABLATION.items() for method in (OURS, part)]


PARTS = {part.__name__: part for part in (planted, sweep, contest, intervals, paper, simulations, ablation)}
