"""Which methods run on which sets, and how often. The counts fit a few hours on two cores."""

from benchmarks.accuracy import OURS
from benchmarks.peers import DISTRIBUTIONAL
from benchmarks.sets import STUDIES
from benchmarks.simulations import SIZES

PEERS = [*DISTRIBUTIONAL, "causal forest"]
VARIANTS = [method for method in OURS if method != "paper"]
ABLATED = {"ihdp": 10, "confounders": 3}
FEWER = {"acic": 5, "confounders": 5, "noise": 5, "large": 1, "hillstrom": 2}  # repetitions of the costly sets
COVERAGE_SETS = 200

Run = tuple[str, int, str]  # a set, a seed and a method


def _runs(name: str, count: int, methods: list[str]) -> list[Run]:
    return [(name, seed, method) for seed in range(count) for method in methods]


def accuracy(with_data: bool) -> list[Run]:
    runs = _runs("ihdp", 100, ["fccn"]) + _runs("ihdp", 10, [*PEERS, "policy tree", "paper"])
    runs += _runs("edu", 10, ["fccn"]) + _runs("edu", 5, PEERS) + _runs("edu", 3, ["paper"])
    for name in ("acic", *SIZES):
        runs += _runs(name, FEWER.get(name, 10), ["fccn", *PEERS]) + _runs(name, 1, ["paper"])
    if with_data:
        runs += _runs("ihdp-official", 10, ["fccn"])
        for name in STUDIES:
            runs += _runs(name, FEWER.get(name, 3), ["fccn", *DISTRIBUTIONAL]) + _runs(name, 1, ["paper"])
    return runs


def ablation() -> list[Run]:
    return [run for name, count in ABLATED.items() for run in _runs(name, count, VARIANTS)]
