"""An outcome whose values are ordered labels."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from scipy.special import ndtr

from ccn_tasks import FCCN, InputError, load, read_table

LABELS = ["poor", "fair", "good", "very good"]


def survey(rows=1200):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=rows), "arm": rng.integers(2, size=rows)})
    level = table["x"] + 0.8 * table["arm"] + rng.normal(size=rows)
    return table.assign(health=pd.cut(level, [-np.inf, -1, 0, 1, np.inf], labels=LABELS))


def test_utilities_name_the_labels(tmp_path):
    table = survey()
    FCCN(members=2).fit(table, "arm", "health").export(tmp_path / "b")
    bundle = load(tmp_path / "b")
    person = {"x": 0.0}
    utilities = (
        'health >= "Good"',
        'y in ("good", "very good")',
        '"fair" < y',
        'prob(health == "good" or health == "very good")',
    )
    for utility in utilities:
        scores = bundle.decide(person, utility)
        assert scores[["utility_0", "utility_1"]].iloc[0].tolist() == pytest.approx(ndtr([0, 0.8]), abs=0.05)
    assert '"poor" 1, "fair" 2, "good" 3, "very good" 4' in scores.attrs["meaning"][0]
    assert bundle.score(table.astype({"health": str})) == bundle.score(table)
    with pytest.raises(InputError, match='names "great", but the labels'):
        bundle.decide(person, 'y >= "great"')


@pytest.mark.parametrize("ending", [".dta", ".sav", ".parquet"])
def test_a_files_own_order_of_labels_is_kept(ending, tmp_path, ccn):
    table = survey(300)
    path = tmp_path / f"survey{ending}"
    if ending == ".parquet":
        table.to_parquet(path)
    else:
        write = pyreadstat.write_dta if ending == ".dta" else pyreadstat.write_sav
        coded = table.assign(health=table["health"].cat.codes.astype(int) + 1)
        write(coded, str(path), variable_value_labels={"health": dict(enumerate(LABELS, 1))})
    assert read_table(path)["health"].dtype == table["health"].dtype
    said = ccn(
        "fit", path, "--treatment", "arm", "--outcome", "health", "--steps", 5, "--members", 2, "-o", tmp_path / "b"
    )
    assert '"poor" 1, "fair" 2, "good" 3, "very good" 4' in said
