"""Retraining, promotion and the review, for a time to an event."""

import numpy as np
import pytest
from processes import ungate
from studies import clinic, hazard

from ccn_tasks.operations import inbox, monitoring
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server"), pytest.mark.xdist_group("prefect")]


def test_censored_bundles_are_promoted_and_reviewed_within_the_follow_up(study_file, tmp_path, monkeypatch):
    from ccn_tasks.flows.unattended import retrain

    ungate(monkeypatch)
    keys = {"outcome": "days", "event": "died", "utility": "y > 100", "operations": {"outcomes": "outcomes.csv"}}
    assert retrain(str(study_file(clinic(900, seed=2), horizon=140, **keys)))["outcome"] == "promoted"
    assert "crps_change" in retrain(str(study_file(clinic(900, seed=2), **keys)))
    last = retrain(str(path := study_file(clinic(900, seed=2), horizon=120, **keys)))
    assert (last["objection"], Store(tmp_path / "store").load().support.horizon) == (
        "its horizon is not the study's",
        120,
    )

    study = read_study(path)
    people = clinic(1200, seed=1)[["id", "risk", "age"]]
    (tmp_path / "inbox").mkdir()
    people.to_csv(tmp_path / "inbox" / "a.csv", index=False)
    (arrival,) = inbox.arrivals(study)
    inbox.score_arrival(study, arrival)
    rate = hazard(people["risk"], Store(tmp_path / "store").load().decide(people, "y > 100")["decision"] == "drug")
    rng = np.random.default_rng(0)
    time = rng.exponential(1 / rate)

    def review(longest):
        left = rng.uniform(0, longest, len(time))
        people[["id"]].assign(days=np.minimum(time, left), died=time <= left).to_csv(tmp_path / "outcomes.csv")
        return monitoring.review(study)[0]

    late = review(300)
    assert late["realised_value"]["estimate"] == pytest.approx(np.exp(-100 * rate).mean(), abs=0.04)
    early = review(60)
    assert (early["horizon"] < 60, early["calibration"]["calibrated"], early["realised_value"]) == (True, True, None)
    assert "not been followed long enough" in monitoring.summary([early])[0]["advantage"]
