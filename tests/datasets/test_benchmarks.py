import io

import numpy as np
import pandas as pd
import pytest

from ccn_tasks import InputError
from ccn_tasks.datasets import benchmarks, edu, ihdp
from ccn_tasks.datasets.raw_tables import write_raw
from ccn_tasks.datasets.truth import true_model_metrics
from ccn_tasks.pipeline.plans import make_plan

RAW = pd.read_csv(ihdp.TABLE)


def test_ihdp_follows_surface_b():
    drawn = ihdp.simulate(RAW, 3)
    assert (len(drawn), drawn["treatment"].sum(), drawn["test"].sum()) == (747, 139, 75)
    assert (drawn["mu1"] - drawn["mu0"])[drawn["treatment"] == 1].mean() == pytest.approx(4)
    slopes = np.linalg.lstsq(drawn[ihdp.COVARIATES].assign(one=1), np.log(drawn["mu0"]))[0][:-1]
    assert set(slopes.round(6)) <= {0, 0.1, 0.2, 0.3, 0.4}


def test_the_true_model_has_the_published_log_likelihood():
    scores = [
        true_model_metrics("ihdp", benchmarks.held_out(ihdp.simulate(RAW, s).assign(test=True))) for s in range(8)
    ]
    assert np.mean([score["ll"] for score in scores]) == pytest.approx(-1.42, abs=0.02)
    assert np.mean([score["crps"] for score in scores]) == pytest.approx(1 / np.sqrt(np.pi), abs=0.01)


def test_edu_follows_the_recipe_and_training_sees_no_truth():
    drawn = edu.simulate(pd.read_csv(io.StringIO(edu.stand_in())), 0)
    assert drawn["test"].sum() == 1000
    assert not (drawn["test"] & drawn["band"]).any()
    treated = drawn[drawn["treatment"] == 1]
    spreads = (treated["outcome"] - treated["mu1"]).groupby(treated["m"]).std()
    assert spreads.tolist() == pytest.approx([1, 0.5], rel=0.1)
    sample = benchmarks.training_sample(drawn)
    assert list(sample.covariates) == edu.COVARIATES
    assert not drawn.loc[sample.covariates.index, ["test", "band"]].any(axis=None)


def test_official_files_are_read_in_both_formats(tmp_path):
    draws = [ihdp.simulate(RAW, seed) for seed in range(2)]
    draws[0][ihdp.COLUMNS].to_csv(tmp_path / "ihdp_npci_1.csv", header=False, index=False)
    for part, rows in (("train", slice(672)), ("test", slice(672, None))):
        names = dict(zip(("t", "yf", "ycf", "mu0", "mu1", "x"), [*ihdp.COLUMNS[:5], ihdp.COVARIATES], strict=True))
        arrays = {key: np.stack([drawn[name][rows] for drawn in draws], -1) for key, name in names.items()}
        np.savez(tmp_path / f"ihdp.{part}.npz", **arrays)
    for name, last in (("ihdp_npci_1.csv", 0), ("ihdp.train.npz", 1)):
        data = make_plan("ihdp", table=str(tmp_path / name)).write_prepared(tmp_path / "prepared")
        assert (data.facts["data"], data.facts["repetitions"], data.draw(last)["test"].sum()) == (
            "official",
            last + 1,
            75,
        )
        np.testing.assert_allclose(data.draw(last)[ihdp.COLUMNS], draws[last][ihdp.COLUMNS])


def test_a_users_edu_file_is_not_called_a_stand_in(tmp_path):
    table = pd.read_csv(io.StringIO(edu.stand_in()))[:2000]
    table.rename(columns=lambda name: name.replace("x", "question ")).to_csv(tmp_path / "edu.csv", index=False)
    plan = make_plan("edu", table=str(tmp_path / "edu.csv"), repetitions=1)
    assert plan.write_prepared(tmp_path / "prepared").facts["data"] == "simulated"


def test_raw_tables_never_replace_a_users_file(tmp_path):
    (tmp_path / "edu.csv").write_text("mine")
    with pytest.raises(InputError, match="Move or delete it"):
        write_raw(tmp_path)
    assert (tmp_path / "edu.csv").read_text() == "mine"
