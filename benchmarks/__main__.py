"""python -m benchmarks [--data FOLDER] [PART ...]: measure what is not yet measured, and print the tables."""

import argparse
from functools import partial
from pathlib import Path

from joblib import Parallel, delayed
from tqdm import tqdm

from benchmarks import accuracy, coverage, plan, sets, soak, speed, studies, tables
from benchmarks.results import kept

PARTS = ("accuracy", "ablation", "studies", "coverage", "speed", "soak")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; or tables, to measure nothing")
    parser.add_argument(
        "--data", type=Path, help="a folder with ihdp/ and studies/; without it, those rows are left out"
    )
    parser.add_argument("--results", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument("--method", help="measure only this method's accuracy")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "tables"}:
        parser.error(f"there is no part {unknown.pop()}")

    def scored(runs: list[plan.Run]) -> dict:
        chosen = [run for run in runs if options.method in (None, run[2])]
        return {
            f"{name}/{method}/{seed}": partial(accuracy.measure, name, seed, method, options.data)
            for name, seed, method in chosen
        }

    work = {
        "accuracy": scored(plan.accuracy(options.data is not None)),
        "ablation": scored(plan.ablation()),
        "studies": {
            f"studies/{name}": partial(studies.measure, name, options.data) for name in sets.STUDIES if options.data
        },
        "coverage": {
            f"coverage/{scenario}/{seed}": partial(coverage.measure, scenario, seed)
            for seed in range(plan.COVERAGE_SETS)
            for scenario in coverage.SCENARIOS
        },
        "speed": {f"speed/{name}": part for name, part in speed.PARTS.items()},
        "soak": {"soak": soak.measure},
    }
    for part in (part for part in PARTS if part in options.parts):
        pool = Parallel(1 if part in ("speed", "soak") else options.jobs, return_as="generator_unordered")
        list(tqdm(pool(delayed(kept)(options.results, *job) for job in work[part].items()), part, len(work[part])))
    print(tables.markdown(options.results))


if __name__ == "__main__":
    main()
