"""A folder of parts, scored into a folder. tests/test_flows.py has the same on a cluster."""

import json
import shutil
from functools import partial

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import open_to_others
from studies import shop

from ccn_tasks import InputError, load, storage
from ccn_tasks.cohorts import budget, staging, uniqueness
from ccn_tasks.cohorts.checking import check_cohort
from ccn_tasks.cohorts.folders import Folder
from ccn_tasks.cohorts.parts import Opened
from ccn_tasks.cohorts.scoring import score_file
from ccn_tasks.data.files.reading import Reading
from ccn_tasks.decision.allocation import choose, hull
from ccn_tasks.decision.executor import on_threads
from ccn_tasks.decision.request import Request

CUTS = (0, 40, 40, 700, 1500, 2400)  # the second part is empty


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def bundle(shop_bundle):
    return load(shop_bundle)


def write_parts(table=None, folder="cohort"):
    table = shop(CUTS[-1], seed=3) if table is None else table
    for at in range(len(CUTS) - 1):
        storage.filesystem(folder)[0].makedirs(f"{folder}/wave=0{at}", exist_ok=True)
        part = table[CUTS[at] : CUTS[at + 1]]
        part.astype({"age": "int8"} if at == 2 and part["age"].dtype == int else {}).to_parquet(
            f"{folder}/wave=0{at}/0.parquet"
        )
    storage.write_text(f"{folder}/_SUCCESS", "")


def with_rules(shop_bundle, tmp_path, *rules):
    folder = shutil.copytree(shop_bundle, tmp_path / "bundle")
    suite = json.loads((folder / "expectations.json").read_text())
    suite["expectations"] += [{"type": f"expect_{kind}", "kwargs": kwargs, "severity": s} for kind, kwargs, s in rules]
    storage.write_json(folder / "expectations.json", suite)
    return load(folder)


def checked(bundle, report=None):
    return check_cohort(bundle, "cohort", Reading(), report, output="scores")


@pytest.mark.parametrize(
    "asked",
    [
        {"quantiles": [0.1], "reasons": 1, "eligible": {"E-Mail": 'wave != "02" and region != "Mars"'}},
        {"budget": 500, "explore": 0.2, "id": ""},
        {"budget": 900.5, "cost": {"E-Mail": "age / 30"}, "explore": 0.1, "seed": 4},
        {"budget": 1000, "utility": {"control": "0", "E-Mail": "1"}},  # every row is tied
        {"budget": 1e6},
        {"budget": 2000, "rule": 'where(age > 50, "E-Mail", "control")'},
    ],
)
def test_the_results_are_one_machines(bundle, asked):
    write_parts()
    alone = score_file(bundle, "cohort", "alone.parquet", Request(**asked))
    parts = score_file(bundle, "cohort", "scores", Request(**asked))
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), pd.read_parquet("alone.parquet"), atol=1e-6)
    assert parts | {"totals": None} == alone | {"totals": None}
    assert parts["totals"].keys() == alone["totals"].keys()
    for name, total in alone["totals"].items():
        if name in ("outcome", "utility", "uplift"):
            found = parts["totals"][name]
            assert found["estimate"] == pytest.approx(total["estimate"])
            assert found["high"] - found["low"] == pytest.approx(total["high"] - total["low"], rel=0.1, abs=0.01)
        else:
            assert parts["totals"][name] == pytest.approx(total)


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.sampled_from([1, 1e-3, 1e-9, 1e-14]), st.floats(0, 1.2))
def test_parts_share_a_budget_as_one_cohort_does(seed, spread, share):
    rng = np.random.default_rng(seed)
    costs = np.array([[0.5], [1.5], [2.5]]) * np.ones(60)
    utilities = costs * (1 + spread * rng.integers(0, 4, (3, 60)))
    cap = 30 + round(120 * share)
    steps = [hull(utilities[:, rows], costs[:, rows]) for rows in np.split(np.arange(60), [7, 30])]
    with on_threads() as executor, staging.open_staging("memory://work/scores", "cohort") as spill:
        allocators = budget.allocators(Opened(steps, executor, spill), lambda at: [steps[at]], cap)
    found = np.concatenate([allocator.assign(own) for allocator, own in zip(allocators, steps, strict=True)])
    assert found.tolist() == choose(utilities, costs, cap).tolist()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (("column_values_to_be_unique", {"column": "id"}), "2 rows share their value"),
        (("table_row_count_to_be_between", {"max_value": 2000}), "it has 2,400 rows"),
        (("column_values_to_be_between", {"column": "visits", "max_value": 5}), 'row 2001 holds "9"'),
        (("column_values_to_be_between", {"column": "visits", "max_value": 5, "mostly": 0.9}), "399 more"),
        (("column_values_to_be_between", {"column": "visits", "max_value": 5, "mostly": 0.8}), None),
        (("table_row_count_to_be_between", {"min_value": 2000}), None),
    ],
)
def test_a_rule_is_judged_on_the_whole_cohort(shop_bundle, tmp_path, monkeypatch, rule, message):
    monkeypatch.setattr(uniqueness, "BUCKET_ROWS", 1000)
    table = shop(2400).assign(visits=np.where(np.arange(2400) < 2000, 1, 9))
    table.loc[2399, "id"] = table.loc[0, "id"]
    write_parts(table)
    bundle = with_rules(shop_bundle, tmp_path, (*rule, "critical"))
    for work in (partial(checked, bundle), partial(score_file, bundle, "cohort", "scores")):
        if message:
            with pytest.raises(InputError, match=message):
                work()
        else:
            work()
    assert {path.name for path in tmp_path.iterdir()} == {"bundle", "cohort"} | (set() if message else {"scores"})


def test_flags_and_drift_are_one_machines(shop_bundle, tmp_path):
    table = shop(2400)
    write_parts(table.assign(age=table["age"] + 30, region=table["region"].mask(table.index % 100 == 0, "Mars")))
    bundle = with_rules(
        shop_bundle,
        tmp_path,
        ("column_values_to_be_unique", {"column": "age"}, "warning"),
        ("column_values_to_be_between", {"column": "spend", "max_value": 14}, "warning"),
        ("column_median_to_be_between", {"column": "age", "max_value": 50}, "warning"),
    )
    alone = check_cohort(bundle, "cohort", Reading())
    parts = checked(bundle, tmp_path / "report")
    assert (parts["drift"], sorted(map(str, parts["flags"]))) == (alone["drift"], sorted(map(str, alone["flags"])))
    assert len(parts["flags"]) >= 5
    offending = pd.read_csv("report/cohort_offending_rows.csv")
    assert offending["row"][offending["column"] == "region"].tolist() == list(range(1, 2400, 100))
    alone, parts = (score_file(bundle, "cohort", output) for output in ("alone.parquet", "scores"))
    assert (parts["notes"], parts["unsupported"]) == (alone["notes"], alone["unsupported"])


def test_the_first_rows_settle_how_all_parts_spell_dates(bundle):
    table = shop(2400).assign(joined=np.where(np.arange(2400) < 40, "03/25/2024", "03/04/2024"))
    write_parts(table)
    checked(bundle)
    score_file(bundle, "cohort", "scores")
    expected = bundle.decide(table.assign(joined=pd.to_datetime(table["joined"], format="%m/%d/%Y")))
    np.testing.assert_allclose(pd.read_parquet("scores")["gain"], expected["gain"], atol=1e-4)


def test_earlier_scores_are_replaced_whole_or_kept_and_nothing_else_ever_is(bundle, tmp_path):
    write_parts()
    (tmp_path / "cohort").chmod(0o700)
    score_file(bundle, "cohort", "scores")
    assert open_to_others(tmp_path / "scores") == []
    rule = Request(budget=1000, rule='where(age > 0, "E-Mail", "control")')  # which each part could afford
    with pytest.raises(InputError, match="must cover the rule, 2400"):
        score_file(bundle, "cohort", "scores", rule)
    assert len(pd.read_parquet("scores")) == 2400
    shutil.rmtree("cohort/wave=04")
    score_file(bundle, "cohort", "scores")
    assert len(pd.read_parquet("scores")) == 1500

    shutil.copytree("scores", "theirs", ignore=shutil.ignore_patterns(staging.MARK))
    (tmp_path / "scores" / ".notes").touch()
    (tmp_path / "file").touch()
    for output in ("theirs", "scores", "file", "cohort/scores", "memory://bucket"):
        with pytest.raises(InputError, match=r"would replace|must lie outside|within a bucket"):
            score_file(bundle, "cohort", output)
    assert not list(tmp_path.glob(".partial-*"))


def test_in_an_object_store_no_reader_gets_half_of_the_scores(bundle, monkeypatch):
    write_parts(folder="memory://half/cohort")
    score = partial(score_file, bundle, "memory://half/cohort", "memory://half/scores")
    memory = fsspec.filesystem("memory")
    copy = type(memory).cp_file

    def failing(self, origin, target):
        if target.endswith("2.parquet"):
            raise ConnectionError
        copy(self, origin, target)

    with monkeypatch.context() as broken:
        broken.setattr(type(memory), "cp_file", failing)
        with pytest.raises(ConnectionError):
            score()
    with pytest.raises(pa.ArrowInvalid):
        pd.read_parquet("memory://half/scores")
    score()
    assert len(pd.read_parquet("memory://half/scores")) == 2400
    assert not [name for name in memory.find("/half") if ".partial" in name]


def test_links_to_parts_and_to_folders_are_followed(bundle, tmp_path):
    write_parts(folder="real")
    (tmp_path / "cohort").mkdir()
    (tmp_path / "cohort" / "a.parquet").symlink_to(tmp_path / "real" / "wave=00" / "0.parquet")
    (tmp_path / "cohort" / "more").symlink_to(tmp_path / "real" / "wave=02")
    assert [score_file(bundle, "cohort", output)["rows"] for output in ("alone.parquet", "scores")] == [700, 700]


def test_a_worker_that_has_another_disk_is_refused(tmp_path):
    with pytest.raises(InputError, match="shared disk"):
        staging.Staging(str(tmp_path / "elsewhere"), "scores").part(0)


def test_a_part_that_changes_between_passes_is_refused():
    write_parts()
    with on_threads() as executor:
        cohort = Folder.survey("cohort", Reading(), executor)
    shop(41).to_parquet("cohort/wave=00/0.parquet")
    with pytest.raises(InputError, match="changed while"):
        next(cohort.batches(0))


def test_bad_folders_are_refused_without_naming_a_value(bundle, tmp_path):
    (tmp_path / "cohort").mkdir()
    with pytest.raises(InputError, match="must hold Parquet files"):
        score_file(bundle, "cohort", "scores")
    shop(0).to_parquet("cohort/0.parquet")
    assert score_file(bundle, "cohort", "scores")["rows"] == len(pd.read_parquet("scores")) == 0
    shop(5).drop(columns="age").to_parquet("cohort/1.parquet")
    with pytest.raises(InputError, match='differs from the first in "age"'):
        score_file(bundle, "cohort", "scores")
    shop(5).to_parquet("cohort/0.parquet")
    shop(5).astype({"age": str}).to_parquet("cohort/1.parquet")
    with pytest.raises(InputError, match=r'agree in their types.* "age"'):
        score_file(bundle, "cohort", "scores")
    storage.write_text("cohort/name=Private/0.parquet", "not Parquet")
    with pytest.raises(InputError, match=r"Private.* cannot be read as Parquet") as caught:
        score_file(bundle, "cohort", "scores")
    assert "Private" not in caught.value.public
