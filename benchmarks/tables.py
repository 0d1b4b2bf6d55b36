"""The tables of docs/benchmarks.md, from whatever has been measured."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import coverage, plan
from benchmarks.sets import STUDIES
from benchmarks.simulations import SIZES
from ccn_tasks.evaluation.verdict import spell
from ccn_tasks.storage import read_json

Row = dict[str, object]
METHODS = ["fccn", "paper", *plan.PEERS, "policy tree"]
RANKED = [method for method in METHODS if method != "paper"]  # it has too few repetitions
WITH_TRUTH = ["acic", *SIZES]


def _runs(folder: Path, *names: str) -> pd.DataFrame:
    found = {int(path.stem): read_json(path) for path in folder.joinpath(*names).glob("*.json")}
    return pd.DataFrame.from_dict(found, orient="index", dtype=float).sort_index()


def _mean(runs: pd.DataFrame, metric: str, pattern: str = "{:.3f}") -> str:
    if metric not in runs:
        return ""
    return pattern.format(runs[metric].mean()) + (f" ± {pattern.format(runs[metric].sem())}" if len(runs) > 1 else "")


def _benchmark(folder: Path, name: str, metrics: dict[str, str]) -> Iterator[Row]:
    """Ours appears once for each number of repetitions that a rival has, so that like is beside like."""
    every = {method: runs for method in METHODS if len(runs := _runs(folder, name, method))}
    for count in sorted({len(runs) for runs in every.values()}, reverse=True):
        for method, runs in every.items():
            if len(runs) == count or (method == "fccn" and len(runs) > count):
                yield {"method": method, "repetitions": count} | {
                    title: _mean(runs[:count], m) for m, title in metrics.items()
                }


def _ranked(folder: Path, names: list[str], metric: str) -> Iterator[Row]:
    for name in names:
        every = {method: runs[metric] for method in RANKED if metric in (runs := _runs(folder, name, method))}
        if "fccn" not in every or len(every) < 2:
            continue
        table = pd.DataFrame(every).dropna()
        rival = table.drop(columns="fccn").mean().idxmin()
        lead, ratio = table[rival] - table["fccn"], table["fccn"].mean() / table[rival].mean()
        if ratio <= 1:
            verdict = "first"
        elif metric == "crps":
            verdict = "within 1 SE" if -lead.mean() <= lead.sem() else "**behind**"
        else:
            verdict = "within 10%" if metric == "pehe" and ratio <= 1.1 else "**behind**"
        yield (
            {"set": name, "repetitions": len(table)}
            | {m: f"{v:.4g}" for m, v in table.mean().items()}
            | {"we are": verdict}
        )


def _beside_paper(folder: Path, names: list[str]) -> Iterator[Row]:
    for name in names:
        ours, paper = (_runs(folder, name, method) for method in ("fccn", "paper"))
        if len(seeds := ours.index.intersection(paper.index)):
            yield {"set": name} | {
                f"{metric.upper()}, {method}": f"{runs.loc[seeds, metric].mean():.4g}"
                for metric in ("crps", "pehe")
                for method, runs in (("fccn", ours), ("paper", paper))
                if metric in runs
            }


def _ablation(folder: Path) -> Iterator[Row]:
    for method in plan.VARIANTS:
        row: Row = {"variant": method}
        for name, count in plan.ABLATED.items():
            runs = _runs(folder, name, method)[:count]
            metrics = {"ll": "LL", "pehe": "PEHE"} if name != "confounders" else {"ll": "LL", "ate_error": "ATE error"}
            row |= {
                f"{name} {title}": f"{runs[metric].mean():.3f}" for metric, title in metrics.items() if metric in runs
            }
        if len(row) > 1:
            yield row


def _edu_coverage(folder: Path) -> Iterator[Row]:
    if len(runs := _runs(folder, "edu", "fccn")):
        for name, title in (("covered", "ours"), ("cut", "cut to 1.1 times the true width")):
            yield {"interval": title} | {
                f"arm {arm}, m = {m}": _mean(runs, f"{name}_arm{arm}_m{m}") for arm in (0, 1) for m in (0, 1)
            }


def _distilling(folder: Path) -> Iterator[Row]:
    groups = {"IHDP": ["ihdp"], "EDU": ["edu"], "ACIC": ["acic"], "simulations": list(SIZES), "studies": list(STUDIES)}
    for group, names in groups.items():
        if len(runs := pd.concat([_runs(folder, name, "fccn") for name in names])):
            yield {"sets": group, "fits": len(runs), "distilled": int(runs["distilled"].sum())} | {
                metric.upper(): f"{(runs[metric] / runs[f'ensemble_{metric}']).mean() - 1:+.2%}"
                for metric in ("crps", "pehe")
                if metric in runs
            }


def _studies(folder: Path) -> Iterator[Row]:
    for name in (name for name in STUDIES if (folder / "studies" / f"{name}.json").exists()):
        found = read_json(folder / "studies" / f"{name}.json")
        gain, base = found["crps_gain"], found["baseline_crps"]["estimate"]
        yield {
            "study": name,
            "rows scored": f"{found['scored']:,}",
            "CRPS gain over the baseline": f"{gain['estimate'] / base:.2%} ± {gain['se'] / base:.2%}",
            "in the 90% interval": f"{found['coverage_90']['estimate']:.1%} ± {found['coverage_90']['se']:.1%}",
            "average effect": spell(found["effect"]),
            "DoubleML": spell(found["doubleml"]),
            "difference in means": f"{found['difference']:.4g}",
        }


def _speed(folder: Path) -> Iterator[Row]:
    found = {path.stem: read_json(path) for path in (folder / "speed").glob("*.json")}
    rows = []
    if s := found.get("ihdp_fit"):
        rows.append(
            (
                "one IHDP fit",
                f"{s['ours']:.2f} s",
                f"the paper's set-up, {s['paper']:.0f} s",
                f"{s['paper'] / s['ours']:.0f} times faster",
            )
        )
    if s := found.get("large_fit"):
        state = "" if s["forest_finished"] else "stopped unfinished at "
        forest = f"causal forest, {state}{s['forest']:.0f} s and {s['forest_peak']:,.0f} MB"
        rows.append(
            (
                "`ccn fit`, 1M rows x 30",
                f"{s['ours']:.0f} s, {s['peak']:,.0f} MB",
                forest,
                "faster" if s["ours"] < s["forest"] else "**slower**",
            )
        )
    if s := found.get("scoring"):
        rate, peer = 1e7 / s["seconds_10m"], max(s["peers"], key=s["peers"].get)
        rival = s["peers"][peer] * s["cores"]
        rows += [
            (
                "decisions in memory, one thread",
                f"{s['in_memory']:,.0f} rows/s",
                f"the paper's grid, {s['paper_grid']:.0f} rows/s",
                f"{s['in_memory'] / s['paper_grid']:,.0f} times",
            ),
            (
                "`ccn score`, 10M rows x 25",
                f"{rate:,.0f} rows/s",
                f"the fastest peer ({peer}), {rival:,.0f} rows/s",
                f"{rate / rival:.1f} times",
            ),
            (
                "the same",
                f"{s['seconds_10m']:.1f} s",
                f"reading and writing alone, {s['read_and_write']:.1f} s",
                f"{s['seconds_10m'] / s['read_and_write']:.2f} times as long",
            ),
            *(
                (
                    f"the same, fitted to {kind}",
                    f"{seconds:.1f} s",
                    "",
                    f"{seconds / s['read_and_write']:.2f} times as long",
                )
                for kind, seconds in s["other_bundles"]
            ),
            (
                "the same, with the untidy cohort",
                f"{s['untidy']:.1f} s",
                f"reading and writing alone, {s['untidy_bare']:.1f} s",
                f"{s['untidy'] / s['untidy_bare']:.2f} times as long",
            ),
            (
                "peak memory, 10M rows",
                f"{s['peak_10m']:.0f} MB",
                f"1M rows, {s['peak_1m']:.0f} MB",
                f"{s['peak_10m'] / s['peak_1m']:.2f} times",
            ),
            (
                "`ccn score`, 100 rows",
                f"{s['few_rows']:.2f} s",
                f"importing onnxruntime and pandas, {s['imports']:.2f} s",
                f"{s['few_rows'] / s['imports']:.2f} times as long",
            ),
        ]
    if s := found.get("pipeline"):
        rows.append(("`ccn run ihdp`, 10 repetitions", f"{s['seconds']:.0f} s", "", ""))
    return (dict(zip(("work", "ours", "beside", "ratio"), row, strict=True)) for row in rows)


def markdown(folder: Path) -> str:
    shared = {"ll": "LL", "gap": "LL gap", "pehe": "PEHE"}
    ihdp = shared | {f"accuracy_{name}": f"accuracy, {name}" for name in ("linear", "threshold", "average")}
    widths = {f"width_arm{arm}_m{m}": f"arm {arm}, m = {m}" for arm in (0, 1) for m in (0, 1)}
    gains = {name: runs for name in ["ihdp", "edu", *WITH_TRUTH] if len(runs := _runs(folder, name, "fccn"))}
    covered = {name: runs for name in coverage.SCENARIOS if len(runs := _runs(folder, "coverage", name))}
    tables = {
        "IHDP, simulated": _benchmark(folder, "ihdp", ihdp),
        "IHDP, official": _benchmark(folder, "ihdp-official", ihdp),
        "EDU, stand-in": _benchmark(
            folder, "edu", shared | {"auc_personal": "AUC", "coverage_90": "in the 90% interval"}
        ),
        "EDU, stand-in: width over true width": (
            row for row in _benchmark(folder, "edu", widths) if row["arm 0, m = 0"]
        ),
        "EDU, stand-in: coverage": _edu_coverage(folder),
        "CRPS": _ranked(folder, [*WITH_TRUTH, *STUDIES], "crps"),
        "PEHE": _ranked(folder, WITH_TRUTH, "pehe"),
        "Error of the average effect": _ranked(folder, ["confounders"], "ate_error"),
        "Beside the paper's architecture": _beside_paper(folder, [*WITH_TRUTH, *STUDIES]),
        "Ablation": _ablation(folder),
        "Distilling": _distilling(folder),
        "Real studies": _studies(folder),
        "Coverage of policy values": (
            {"scenario": name, "data sets": len(runs)} | {m: f"{v:.1%}" for m, v in runs.mean().items()}
            for name, runs in covered.items()
        ),
        "Coverage of each person's gain": (
            {
                "set": name,
                "covered": f"{runs['gain_coverage'].mean():.1%}",
                "half-width": f"{runs['gain_margin'].mean():.2f}",
                "PEHE": f"{np.mean(runs['pehe']):.2f}",
            }
            for name, runs in gains.items()
        ),
        "Speed": _speed(folder),
        "Soak": (read_json(path) for path in folder.glob("soak.json")),
    }
    return "\n".join(f"### {title}\n\n{_table(rows)}\n" for title, found in tables.items() if (rows := list(found)))


def _table(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names), *([str(row.get(name, "")) for name in names] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
