"""The tables of docs/benchmarks.md, from whatever has been measured."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import (
    contests,
    doses,
    instruments,
    outcomes,
    paths,
    plan,
    scale,
    shapes,
    speed,
    stream,
    studies,
    survival,
)
from benchmarks.accuracy import PEERS
from benchmarks.markdown import Row, grid
from benchmarks.results import Ledger
from benchmarks.variants import OURS
from ccn_tasks.evaluation.report.numbers import spell
from ccn_tasks.storage import read_json

FLOOR = 0.01  # added to both errors before they are divided, so that two tiny ones count as equal


def markdown(folder: Path) -> str:
    ledger = Ledger(folder / "accuracy.jsonl")
    ihdp = {"ll": "LL", "gap": "LL gap", "pehe": "PEHE", "accuracy_linear": "accuracy, linear"}
    ihdp |= {"accuracy_threshold": "accuracy, threshold"}
    edu = {"ll": "LL", "pehe": "PEHE", "auc_personal": "AUC", "coverage_90": "in the 90% interval"}
    tables = {
        "The stream": grid(_stream(ledger.table("stream"))),
        "Shapes": grid(shapes.table(ledger.table("shapes"), OURS)),
        "Real trials": grid(_trials(ledger.table("trials"))),
        "Large tables": grid(_large(ledger.table("large"))),
        "ACIC 2017": grid(_acic_2017(ledger.table("acic2017"))),
        "Strong confounding, evaluated": grid(_evaluated(ledger.table("evaluated"))),
        "Published": grid(_published(ledger)),
        "IHDP, official": grid(_means(ledger.table("ihdp-official"), ihdp)),
        "IHDP, simulated": grid(_means(ledger.table("ihdp"), ihdp)),
        "EDU": grid(_means(ledger.table("edu"), edu)),
    }
    modules = {
        "studies": studies,
        "survival": survival,
        "outcomes": outcomes,
        "instruments": instruments,
        "doses": doses,
    }
    for title, module in (modules | {"speed": speed}).items():
        if found := {path.stem: read_json(path) for path in sorted((folder / title).glob("*.json"))}:
            tables[title.capitalize()] = module.table(found)
    for title, table in {
        "coverage": str,
        "placebo": str,
        "designs/published": str,
        "designs/roll_outs": str,
        "designs/causes": str,
        "designs/coverage": str,
        "ablation": str,
        "paths": paths.table,
        "scale": scale.table,
        "soak": lambda r: grid([r]),
    }.items():
        if (path := folder / f"{title}.json").exists():
            tables[title.capitalize()] = table(read_json(path))
    return "\n".join(f"### {title}\n\n{table}\n" for title, table in tables.items() if table)


def _has(found: pd.DataFrame, *methods: str) -> bool:
    return set(methods) <= set(found.index.get_level_values("method"))


def _geometric(ratios: pd.Series) -> float:
    return float(np.exp(np.log(ratios).mean()))


def _ratios(runs: pd.DataFrame, metric: str, method: str, over: str) -> pd.Series:
    return ((runs.loc[method, metric] + FLOOR) / (runs.loc[over, metric] + FLOOR)).dropna()


def _stream(runs: pd.DataFrame) -> Iterator[Row]:
    if not _has(runs, OURS, *plan.EFFECT_PEERS):
        return
    ratios = pd.DataFrame({f"PEHE over {peer}": _ratios(runs, "pehe", OURS, peer) for peer in plan.EFFECT_PEERS})
    ratios["CRPS over lightgbm"] = _ratios(runs, "crps", OURS, "lightgbm")
    kinds = ratios.index.map(stream.kind_of)
    for kind, part in [("**all**", ratios), *((kind, ratios[kinds == kind]) for kind in stream.EFFECTS)]:
        means = part.apply(_geometric).map("{:.2f}".format).to_dict()
        covered = runs.loc[OURS].loc[part.index, "effect_covered"].mean()
        yield {"effect": kind, "studies": len(part)} | means | {"in its 95% interval": f"{covered:.0%}"}
    yield {"effect": "the worst study"} | ratios.max().map("{:.2f}".format).to_dict()
    seconds = runs["cpu"].groupby("method").mean()
    times = {f"PEHE over {peer}": f"{seconds[OURS] / seconds[peer]:.1f}" for peer in plan.EFFECT_PEERS}
    yield {"effect": f"CPU time over that peer's (ours is {seconds[OURS]:.1f} s)"} | times


def _trials(runs: pd.DataFrame) -> Iterator[Row]:
    for name, by_method in runs.groupby("case", sort=False):
        figures = by_method.droplevel("case").sort_index(key=lambda methods: methods != OURS, kind="stable")
        cells = {method: f"{row['explained']:.3g} ± {row['explained_se']:.2g}" for method, row in figures.iterrows()}
        yield {"trial": name} | cells


def _large(runs: pd.DataFrame) -> Iterator[Row]:
    if not _has(runs, OURS, "lightgbm"):
        return
    ours = runs.loc[OURS].sort_values("rows")
    ratios = ours["crps"] / runs.loc["lightgbm", "crps"]
    for name, row in ours.iterrows():
        figures = {"CRPS over LightGBM's": f"{ratios[name]:.2f}", "in the 85% interval": f"{row['in_85']:.1%}"}
        yield {"table": name, "rows": f"{row['rows']:,.0f}"} | figures
    yield {"table": "**geometric mean**", "CRPS over LightGBM's": f"**{_geometric(ratios):.2f}**"}


def _acic_2017(found: pd.DataFrame) -> Iterator[Row]:
    for method, runs in found.groupby("method", sort=False):
        pehe = runs.droplevel("method")["pehe"].sort_index()
        means = {"all": pehe.mean(), "error of the average effect": runs["ate_error"].mean()}
        yield {"method": method} | {str(name): f"{value:.2f}" for name, value in (pehe.to_dict() | means).items()}


def _evaluated(found: pd.DataFrame) -> Iterator[Row]:
    for (_, name), row in found.iterrows():
        holds = "yes" if row["low"] <= row["truth"] <= row["high"] else "**no**"
        figures = {key: f"{row[key]:.2f}" for key in ("truth", "unadjusted")} | {"estimate": spell(row.to_dict())}
        yield {"study": name if isinstance(name, str) else f"ACIC 2017, {name}"} | figures | {"holds it": holds}


def _published(ledger: Ledger) -> Iterator[Row]:
    titles = {"ihdp": "IHDP, the first 50", "acic2016": "ACIC 2016", "cps": "Lalonde CPS", "psid": "Lalonde PSID"}
    for name, (causal_pfn, other) in contests.PUBLISHED.items():
        found = ledger.table("ihdp-official" if name == "ihdp" else name)
        if _has(found, OURS):
            ours = found.loc[OURS].sort_index()
            pehe, error = ours[["pehe", "pehe_se"]].iloc[-1] if name == "ihdp" else ours["pehe"].agg(["mean", "sem"])
            yield {
                "set": titles[name],
                OURS: f"{pehe:.2f} ± {error:.2f}",
                "CausalPFN": causal_pfn,
                "the best other": other,
            }


def _means(found: pd.DataFrame, metrics: dict[str, str]) -> Iterator[Row]:
    shown = found[found.index.isin([OURS, "paper", *PEERS, "policy tree"], "method")]
    for (method, count), row in sorted(shown.iterrows(), key=lambda pair: (-pair[0][1], pair[0][0] != OURS)):
        if count > 1:
            yield {"method": method, "repetitions": count} | {
                title: _mean(row, name) for name, title in metrics.items()
            }


def _mean(row: pd.Series, metric: str) -> str:
    value, error = row.get(metric), row.get(f"{metric}_se")
    return "" if pd.isna(value) else f"{value:.3f}" + ("" if pd.isna(error) else f" ± {error:.3f}")
