"""Competing risks in real studies: the held-out integrated Brier score, beside that of cause-specific Cox models."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.real_tables import rdataset
from ccn_tasks import FCCN
from ccn_tasks.data.study.encodings.encoding import Encoder
from ccn_tasks.designs.responses.follow_up import aalen_johansen, product_limit

TIMES = 50
FOLDS = 5
SETS = ("mgus2", "transplant", "rotterdam")


def read(name: str) -> tuple[pd.DataFrame, float]:
    """A table of R's survival package, with the columns `arm`, `time` and `cause`, and its horizon.

    The cause 1 is of interest: a malignancy, a transplant, or a relapse. 0 is censored.
    """
    raw = rdataset("survival", name)
    assert raw is not None
    if name == "mgus2":
        time = np.where(raw["pstat"] == 1, raw["ptime"], raw["futime"])
        cause = np.where(raw["pstat"] == 1, 1, 2 * raw["death"])
        return raw[["age", "hgb", "creat", "mspike"]].assign(arm=1 * (raw["sex"] == "M"), time=time, cause=cause), 240
    if name == "transplant":
        cause = raw["event"].map({"censored": 0, "ltx": 1, "death": 2, "withdraw": 2})
        table = raw[["age", "year"]].assign(abo=raw["abo"].astype("category"), arm=1 * (raw["sex"] == "m"))
        return table.assign(time=raw["futime"], cause=cause), 500
    time = np.where(raw["recur"] == 1, raw["rtime"], raw["dtime"])
    table = raw[["age", "meno", "grade", "nodes", "pgr", "er", "hormon"]].assign(size=raw["size"].astype("category"))
    return table.assign(arm=raw["chemo"], time=time, cause=np.where(raw["recur"] == 1, 1, 2 * raw["death"])), 3650


def measure(name: str) -> dict[str, Any]:
    """Every row is predicted, under the arm that it had, by models that were fitted on the other folds."""
    table, horizon = read(name)
    times = (np.arange(TIMES) + 0.5) / TIMES * horizon
    fold = np.random.default_rng(0).permutation(len(table)) % FOLDS
    scores = {}
    for method, predict in {"ours": _ours, "cox": _cox, "plain": _plain}.items():
        incidence = np.empty((TIMES, len(table)))
        for held in (fold == each for each in range(FOLDS)):
            incidence[:, held] = predict(table[~held], table[held], times, horizon)
        scores[method] = _brier(table, incidence, times)
    lead = scores["ours"] - scores["cox"]
    return (
        {"set": name, "rows": len(table), "events": int((table["cause"] == 1).sum())}
        | {method: f"{each.mean():.4f}" for method, each in scores.items()}
        | {"ours less Cox": f"{lead.mean():+.4f} ± {lead.std() / np.sqrt(len(lead)):.4f}"}
    )


def _ours(train: pd.DataFrame, test: pd.DataFrame, times: np.ndarray, horizon: float) -> np.ndarray:
    roles = {"event": "cause", "cause": 1, "horizon": horizon, "allow": list(train.columns[:-3])}
    with warnings.catch_warnings(action="ignore"):
        arms = FCCN().fit(train, "arm", "time", **roles).predict(test)
    return np.where(test["arm"] == 1, arms[1].cdf(times[:, None]), arms[0].cdf(times[:, None]))


def _plain(train: pd.DataFrame, test: pd.DataFrame, times: np.ndarray, horizon: float) -> np.ndarray:
    cause = train["cause"].to_numpy()
    steps, rises = aalen_johansen(train["time"].to_numpy(float), cause > 0, cause == 1, np.ones(len(train)))
    return ((steps <= times[:, None]) @ rises)[:, None]


def _cox(train: pd.DataFrame, test: pd.DataFrame, times: np.ndarray, horizon: float) -> np.ndarray:
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    def typed(table: pd.DataFrame) -> pd.DataFrame:
        covariates = table.drop(columns=["time", "cause"])
        return covariates.astype(dict.fromkeys(covariates.select_dtypes("number"), float))

    encoder = Encoder.learn(typed(train))
    x, new = (encoder.features(typed(each)).astype(float) for each in (train, test))
    hazards = []
    for cause in (1, 2):
        cox = CoxPHSurvivalAnalysis(alpha=1.0).fit(x, Surv.from_arrays(train["cause"] == cause, train["time"]))
        hazards.append(np.diff(cox.predict_cumulative_hazard_function(new, return_array=True), prepend=0))
    total = hazards[0] + hazards[1]
    rises = -np.diff(np.exp(-total.cumsum(1)), prepend=1) * hazards[0] / np.maximum(total, 1e-300)
    return (cox.unique_times_ <= times[:, None]) @ rises.T


def _brier(table: pd.DataFrame, incidence: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Each row's mean over the times, weighted by Kaplan and Meier's estimate of staying uncensored."""
    time = table["time"].to_numpy(float)
    cause = table["cause"].to_numpy()
    steps, followed = product_limit(time, cause == 0, np.ones(len(table)), None)
    has_ended = time <= times[:, None]
    followed = np.append(1, followed)[np.searchsorted(steps, np.minimum(time, times[:, None]))]
    is_known = ~has_ended | (cause > 0)
    return (is_known / followed * (incidence - has_ended * (cause == 1)) ** 2).mean(0)
