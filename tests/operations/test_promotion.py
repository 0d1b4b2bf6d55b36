import numpy as np
import pandas as pd
import pytest
from studies import shop

from ccn_tasks import InputError
from ccn_tasks.data import splits
from ccn_tasks.model import fitting
from ccn_tasks.operations.promotion import retrain
from ccn_tasks.operations.store import Store
from ccn_tasks.study import read_study


def held(table):
    return splits.lasting_holdout(splits.label_keys(table["id"]))


def test_promotion_skipping_rejection_and_rollback(study_file, tmp_path, ccn, monkeypatch):
    trained, fit = [], fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda sample, *rest: trained.append(sample) or fit(sample, *rest))
    store, grown = Store(tmp_path / "store"), pd.concat([shop(300), shop(900, seed=1, start=300)])

    first = retrain(read_study(study_file(grown[:300])))
    assert (first["outcome"], store.current()) == ("promoted", first["bundle"])
    assert retrain(read_study(study_file(grown[:300])))["outcome"] == "skipped"
    second = retrain(read_study(study_file(grown)))
    assert (second["outcome"], store.current()) == ("promoted", second["bundle"])

    worse = retrain(read_study(study_file(grown, ignore=["age"])))
    assert (worse["outcome"], "CRPS is worse" in worse["reason"]) == ("rejected", True)
    shifted = retrain(read_study(study_file(grown.assign(spend=grown["spend"] + 2 * held(grown)))))
    assert "not calibrated" in shifted["reason"]
    assert store.current() == second["bundle"]
    assert len(trained) == 4
    assert not any(splits.lasting_holdout(sample.key).any() for sample in trained)

    assert first["bundle"] in ccn("rollback", study_file(grown))
    assert retrain(read_study(study_file(grown)))["outcome"] == "skipped"
    assert store.current() == first["bundle"]
    assert "no earlier bundle" in ccn("rollback", tmp_path / "store", fails=True)
    assert second["bundle"] in ccn("rollback", tmp_path / "store", "--to", second["bundle"])
    assert "roll back" in ccn("history", tmp_path / "store")
    assert "Scored 1,200 rows" in ccn("score", tmp_path / "store", tmp_path / "shop.csv", "-o", tmp_path / "s.csv")

    with pytest.raises(InputError, match="changed while this run was deciding"):
        store.promote(first["bundle"], store.records("history")[0])
    with pytest.raises(InputError, match="lasting holdout is chosen by other columns"):
        retrain(read_study(study_file(grown, cluster="age")))


@pytest.mark.parametrize("recorded", [True, False])
def test_a_policy_that_was_always_followed_cannot_be_retrained_on(study_file, recorded):
    table = shop(1500)
    table["arm"] = np.where(table["age"] + 15 * table["member"] > 50, "E-Mail", "control")
    study = study_file(table.assign(probability=1.0), **({"propensity": "probability"} if recorded else {}))
    with pytest.raises(InputError, match="Retraining needs overlap"):
        retrain(read_study(study))
