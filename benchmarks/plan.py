"""Which methods run on which sets. A run is a set, a case (or a number of repetitions) and a method."""

from typing import Any

from benchmarks import contests, real_tables
from benchmarks.accuracy import PEERS
from benchmarks.shapes import PEER
from benchmarks.shapes import REPORTED as SHAPED
from benchmarks.stream import REPORTED
from benchmarks.trials import NAMES
from benchmarks.variants import OURS

Run = tuple[str, Any, str]

EFFECT_PEERS = ("blend", "r-learner", "causal forest", "lightgbm")
CONFOUNDED = ("concrete", "energy", "wine", "ames", "computers", "kin8nm", "power", "diamonds")


def stream() -> list[Run]:
    return [("stream", seed, method) for seed in REPORTED for method in (OURS, *EFFECT_PEERS)]


def shapes() -> list[Run]:
    return [("shapes", seed, method) for seed in SHAPED for method in (OURS, PEER)]


def trials() -> list[Run]:
    return [("trials", name, method) for name in NAMES for method in (OURS, "blend", "r-learner", "lightgbm")]


def large() -> list[Run]:
    names = (*real_tables.UCI, *real_tables.RDATASETS)
    return [("large", name, method) for name in names for method in (OURS, "lightgbm")]


def contest() -> list[Run]:
    runs = [("acic2017", setting, method) for setting in contests.ACIC_2017 for method in (OURS, "ccn", "bcf")]
    return runs + [(name, number, OURS) for name in ("psid", "cps", "acic2016") for number in range(10)]


def intervals() -> list[Run]:
    return [("evaluated", name, OURS) for name in (*contests.ACIC_2017_EVALUATED, *CONFOUNDED)]


def paper() -> list[Run]:
    runs = [("ihdp-official", 50, method) for method in (OURS, "paper")]
    runs += [("ihdp", 10, method) for method in (OURS, *PEERS, "policy tree")]
    return runs + [("edu", 5, method) for method in (OURS, *PEERS)]


PARTS = {part.__name__: part for part in (stream, shapes, trials, large, contest, intervals, paper)}
