"""tests/test_dvc.py has the other half: that no file which a stage really uses is left out of its basis."""

import json

import pytest

from ccn_tasks.pipeline import stages, staleness
from ccn_tasks.pipeline.stages import Plan
from ccn_tasks.study import Study

READ_THE_STUDY = {"validate", "prepare", "evaluate", "score"}


def bases(path):
    return {stage: staleness.basis(stage, Plan.of(str(path))) for stage in staleness.STAGES}


def changed(before, after):
    return {stage for stage in before if before[stage] != after[stage]}


@pytest.mark.parametrize(
    ("keys", "stale"),
    [
        ({"settings": {"steps": 81, "members": 2}}, {"train"}),
        ({"utility": "y - age"}, READ_THE_STUDY),
        ({"ignore": ["age"]}, READ_THE_STUDY),
        ({"cohort": "shop.csv"}, {"score"}),
        ({"dask": "tcp://127.0.0.1:1", "operations": {"explore": 0.1}}, set()),
    ],
)
def test_a_key_changes_only_the_bases_that_it_is_part_of(study_file, keys, stale):
    assert changed(bases(study_file()), bases(study_file(**keys))) == stale


@pytest.mark.parametrize(("key", "stage"), [("cohort", "score"), ("expectations", "export")])
def test_a_file_counts_by_its_content_and_not_by_its_place(study_file, tmp_path, key, stage):
    for name in ("here", "there"):
        (tmp_path / name).write_text("one")
    before = bases(study_file(**{key: "here"}))
    assert bases(study_file(**{key: "there"})) == before
    (tmp_path / "there").write_text("two")
    assert changed(before, bases(tmp_path / "study.yaml")) == {stage}


def test_every_key_that_can_change_a_result_is_in_some_basis(study_file):
    options = bases(study_file())["score"]["options"]
    elsewhere = {"table", "expectations", "settings", "repetitions", "dask", "operations"}
    assert set(Study.model_fields) - set(options) == elsewhere


def test_a_fit_rests_on_the_model_and_its_libraries_and_not_on_what_comes_after():
    code = staleness.code(stages.train)
    needed = {"ccn_tasks.pipeline.stages", "ccn_tasks.data.study.encoding", "ccn_tasks.model.fitting"}
    assert needed <= set(code["files"])
    assert {"torch", "numpy"} <= set(code["libraries"])
    assert not [name for name in code["files"] if ".evaluation" in name or ".operations" in name]
    assert "prefect" not in json.dumps([staleness.code(getattr(stages, stage)) for stage in staleness.STAGES])
