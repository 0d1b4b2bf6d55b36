"""python -m benchmarks [--data FOLDER] [PART ...]: measure what is not yet measured, and print the tables."""

import argparse
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed
from tqdm import tqdm

from benchmarks import (
    ablation,
    accuracy,
    causes,
    coverage,
    design_coverage,
    doses,
    instruments,
    outcomes,
    outside,
    paths,
    placebo,
    plan,
    published_designs,
    roll_outs,
    scale,
    sets,
    soak,
    speed,
    studies,
    survival,
    tables,
)
from benchmarks.markdown import grid
from benchmarks.results import Ledger, kept

PARTS = (
    *plan.PARTS,
    "studies",
    "survival",
    "outcomes",
    "instruments",
    "doses",
    "coverage",
    "placebo",
    "designs",
    "ablation",
    "speed",
    "paths",
    "scale",
    "soak",
)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; or tables, to measure nothing")
    parser.add_argument("--data", type=Path, default=Path("benchmark-data"), help="see docs/benchmarks.md")
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "tables"}:
        parser.error(f"there is no part {unknown.pop()}")

    pool, data = Parallel(options.jobs, return_as="generator_unordered"), options.data
    for part in (part for part in options.parts if part in plan.PARTS):
        ledger = Ledger(options.results / "accuracy.jsonl")
        runs = [run for run in dict.fromkeys(plan.PARTS[part]()) if run not in ledger.done()]
        for run, result in tqdm(pool(delayed(_measure)(run, data) for run in runs), part, len(runs)):
            ledger.add(run, result)

    singles = {
        "studies": {f"studies/{name}": partial(studies.measure, name, data) for name in sets.STUDIES},
        "survival": {f"survival/{name}": partial(survival.measure, name, data) for name in survival.SETS},
        "outcomes": {f"outcomes/{name}": partial(part, data) for name, part in outcomes.PARTS.items()},
        "instruments": {f"instruments/{name}": partial(part, data) for name, part in instruments.PARTS.items()},
        "doses": {f"doses/{name}": partial(part, data) for name, part in doses.PARTS.items()},
        "coverage": {"coverage": partial(_coverage, pool)},
        "placebo": {"placebo": lambda: placebo.table(placebo.run(pool))},
        "designs": {
            "designs/published": partial(published_designs.measure, data),
            "designs/roll_outs": lambda: roll_outs.table(
                list(pool(map(delayed(roll_outs.measure), roll_outs.REPORTED)))
            ),
            "designs/causes": lambda: grid(list(pool(map(delayed(causes.measure), causes.SETS)))),
            "designs/coverage": partial(_design_coverage, pool),
        },
        "ablation": {"ablation": partial(_ablation, pool, data)},
        "speed": {f"speed/{name}": partial(part, data) for name, part in speed.PARTS.items()},
        "paths": {"paths": paths.measure},
        "scale": {"scale": scale.measure},
        "soak": {"soak": soak.measure},
    }
    for part in (part for part in options.parts if part in singles):
        for name, measure in tqdm(singles[part].items(), part):
            kept(options.results, name, measure)
    print(tables.markdown(options.results))


def _measure(run: plan.Run, data: Path) -> tuple[plan.Run, dict[str, Any]]:
    if run[0] == "evaluated":
        return run, outside.evaluated(run[1], data)
    return run, (outside if run[0] in outside.FAMILIES else accuracy).measure(*run, data)


def _ablation(pool: Parallel, data: Path) -> str:
    jobs = (delayed(ablation.measure)(family, case, data) for family, cases in ablation.CASES.items() for case in cases)
    return ablation.table([line for lines in pool(jobs) for line in lines])


def _design_coverage(pool: Parallel) -> str:
    cases = product(design_coverage.SIMULATIONS, range(1000, 1000 + design_coverage.STUDIES))
    return design_coverage.table(list(pool(delayed(design_coverage.measure)(*case) for case in cases)))


def _coverage(pool: Parallel) -> str:
    cases = [(*cell, seed) for cell, count in coverage.DATA_SETS.items() for seed in range(count)]
    return coverage.table(list(pool(delayed(coverage.measure)(*case) for case in cases)))


if __name__ == "__main__":
    main()
