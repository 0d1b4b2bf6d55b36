"""The tables of docs/benchmarks.md, from whatever has been measured."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import contests, paths, plan, real_tables, scale, speed, studies, survival
from benchmarks.accuracy import PEERS
from benchmarks.markdown import Row, grid
from benchmarks.results import Ledger
from benchmarks.variants import OURS
from ccn_tasks.evaluation.report.numbers import spell
from ccn_tasks.storage import read_json


def markdown(folder: Path) -> str:
    ledger = Ledger(folder / "accuracy.jsonl")
    ihdp = {"ll": "LL", "gap": "LL gap", "pehe": "PEHE", "accuracy_linear": "accuracy, linear"}
    ihdp |= {"accuracy_threshold": "accuracy, threshold"}
    edu = {"ll": "LL", "pehe": "PEHE", "auc_personal": "AUC", "coverage_90": "in the 90% interval"}
    tables = {
        "Planted effects": grid(_planted(ledger.table("planted"))),
        "Small tables": grid(_sweep(ledger.table("sweep"))),
        "ACIC 2017": grid(_acic_2017(ledger.table("acic2017"))),
        "ACIC 2017, evaluated": grid(_evaluated(ledger.table("evaluated"))),
        "Published": grid(_published(ledger)),
        "IHDP, official": grid(_means(ledger.table("ihdp-official"), ihdp)),
        "IHDP, simulated": grid(_means(ledger.table("ihdp"), ihdp)),
        "EDU": grid(_means(ledger.table("edu"), edu)),
        "Simulations": grid(_simulations(ledger)),
        "Ablation": grid(_ablation(ledger)),
    }
    for title, module in {"studies": studies, "survival": survival, "speed": speed}.items():
        if found := {path.stem: read_json(path) for path in sorted((folder / title).glob("*.json"))}:
            tables[title.capitalize()] = module.table(found)
    for title, table in {
        "coverage": str,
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


def _planted(found: pd.DataFrame) -> Iterator[Row]:
    if not _has(found, OURS, "lightgbm", "r-learner"):
        return
    ours = found.loc[OURS].sort_values("rows")
    ratios = pd.DataFrame(
        {
            "CRPS over LightGBM's": ours["crps"] / found.loc["lightgbm", "crps"],
            "PEHE over the R-learner's": ours["pehe"] / found.loc["r-learner", "pehe"],
        }
    ).loc[ours.index]
    tuned = ratios.index.isin(real_tables.TUNED_ON)
    for (name, row), seen in zip(ratios.iterrows(), tuned, strict=True):
        about = {"table": name, "rows": f"{ours['rows'][name]:,.0f}", "tuned on": "yes" if seen else ""}
        yield about | row.map("{:.2f}".format).to_dict() | {"in the 85% interval": f"{ours['in_85'][name]:.1%}"}
    for title, part in (("tuned on", ratios[tuned]), ("not tuned on", ratios[~tuned]), ("all", ratios)):
        yield {"table": f"**geometric mean, {title}**"} | part.apply(_geometric).map("**{:.2f}**".format).to_dict()


def _sweep(found: pd.DataFrame) -> Iterator[Row]:
    if not _has(found, OURS, "quantile forest"):
        return
    ours = found.loc[OURS].reindex(columns=["crps", "in_85", "refused", "crashed"])
    ratios = (ours["crps"] / found.loc["quantile forest", "crps"]).dropna()
    yield {
        "tables": len(ours),
        "refused": int(ours["refused"].count()),
        "crashed": int(ours["crashed"].count()),
        "ahead of the forest": f"{(ratios < 1).mean():.0%} of {len(ratios)}",
        "CRPS over the forest's, median": f"{ratios.median():.2f}",
        "more than a tenth behind": f"{(ratios > 1.1).mean():.0%}",
        "more than a tenth ahead": f"{(ratios < 0.9).mean():.0%}",
        "in the 85% interval": f"{ours['in_85'].mean():.1%}",
    }


def _acic_2017(found: pd.DataFrame) -> Iterator[Row]:
    for method, runs in found[~found.index.isin(plan.ABLATION, "method")].groupby("method", sort=False):
        pehe = runs.droplevel("method")["pehe"].sort_index()
        tuned = pehe.index.isin(contests.ACIC_2017_TUNED_ON)
        means = {"tuned on": pehe[tuned].mean(), "not tuned on": pehe[~tuned].mean(), "all": pehe.mean()}
        means["error of the average effect"] = runs["ate_error"].mean()
        yield {"method": method} | {str(name): f"{value:.2f}" for name, value in (pehe.to_dict() | means).items()}


def _evaluated(found: pd.DataFrame) -> Iterator[Row]:
    for (_, setting), row in found.sort_index().iterrows():
        holds = "yes" if row["low"] <= row["truth"] <= row["high"] else "**no**"
        yield {"setting": setting, "truth": f"{row['truth']:.2f}", "estimate": spell(row.to_dict()), "holds it": holds}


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


def _simulations(ledger: Ledger) -> Iterator[Row]:
    for name, count in plan.SIMULATED.items():
        found = ledger.table(name)
        if (OURS, count) in found.index:
            found = found.xs(count, level="case")
            ours, row = found.loc[OURS], {"set": name, "repetitions": count}
            for metric in ("crps", "pehe"):
                rivals = found[metric].filter(PEERS).dropna()
                row[metric.upper()] = f"{ours[metric]:.3f}"
                row[f"best peer's {metric.upper()}"] = f"{rivals.min():.3f} ({rivals.idxmin()})"
            yield row | {"effect in its 95% interval": f"{ours['effect_covered']:.0%}"}


def _ablation(ledger: Ledger) -> Iterator[Row]:
    for part, (name, case) in plan.ABLATION.items():
        found = ledger.table(name)
        if {(OURS, case), (part, case)} <= set(found.index):
            change = (found.loc[part, case] / found.loc[OURS, case] - 1).reindex(["crps", "pehe"]).dropna()
            yield {"variant": part, "on": f"{name}, {case}"} | {m.upper(): f"{v:+.1%}" for m, v in change.items()}
