"""test_dvc.py has the other half: that no file which a stage really uses is left out of its dependencies."""

from pathlib import Path

import pytest
import yaml

from ccn_tasks.pipeline import staleness, versioning
from ccn_tasks.pipeline.plans import make_plan
from ccn_tasks.pipeline.stages import STAGES
from ccn_tasks.study import Study

ROOT = Path(__file__).parents[2]
READ_THE_STUDY = {"validate", "prepare", "evaluate", "score"}


def named_in_dvc_yaml(stage):
    paths = yaml.safe_load((ROOT / "dvc.yaml").read_text())["stages"][stage]["do"]["deps"]
    return [ROOT / path for path in paths if "${" not in path]


@pytest.mark.parametrize("stage", STAGES)
def test_dvc_yaml_names_all_that_a_stage_imports_and_nothing_else(stage):
    named = named_in_dvc_yaml(stage)
    imported = staleness.dependencies(stage).files.values()
    assert [file for file in imported if not any(file.is_relative_to(path) for path in named)] == []
    assert [path for path in named if not any(file.is_relative_to(path) for file in imported)] == []


@pytest.mark.parametrize(
    ("keys", "stale"),
    [
        ({"settings": {"steps": 81, "members": 2}}, {"train"}),
        ({"utility": "y - age"}, READ_THE_STUDY | {"export"}),
        ({"ignore": ["age"]}, READ_THE_STUDY),
        ({"cohort": "shop.csv", "expectations": "rules.json"}, set()),  # files count by their content
        ({"dask": "tcp://127.0.0.1:1", "operations": {"explore": 0.1}}, set()),
    ],
)
def test_a_key_changes_the_options_of_only_the_stages_that_read_it(study_file, tmp_path, keys, stale):
    def options(study):
        versioning._write_options(make_plan(str(study)), tmp_path)
        return {stage: (tmp_path / "options" / f"{stage}.json").read_text() for stage in STAGES}

    before = options(study_file())
    after = options(study_file(**keys))
    assert {stage for stage in STAGES if before[stage] != after[stage]} == stale


def test_a_policy_that_names_a_new_column_changes_nothing_that_training_reads(study_file, tmp_path):
    before = make_plan(str(study_file())).write_prepared(tmp_path / "before")
    after = make_plan(str(study_file(utility="y - age / 100"))).write_prepared(tmp_path / "after")
    assert before.facts == after.facts
    assert (list(before.sample.personal), list(after.sample.personal)) == ([], ["age"])


def test_every_key_that_can_change_a_result_is_tracked(study_file):
    plan = make_plan(str(study_file()))
    elsewhere = {"table", "query", "cohort_query", "settings", "repetitions", "dask", "operations"}
    assert set(Study.model_fields) - set(plan.data_options()) - set(plan.files()) == elsewhere


def test_a_bundle_depends_on_the_model_and_not_on_the_readers_or_what_comes_after():
    train = staleness.code_version("train")
    assert {"ccn_tasks.model.fitted", "ccn_tasks.data.study.encodings.encoding"} <= set(train["files"])
    assert {"torch", "numpy"} <= set(train["libraries"])
    for stage in ("train", "export"):
        code = staleness.code_version(stage)
        assert not [name for name in code["files"] if name.startswith(("ccn_tasks.data.files", "ccn_tasks.eval"))]
        assert "openpyxl" not in code["libraries"]
    assert not [stage for stage in STAGES if "prefect" in staleness.code_version(stage)["libraries"]]
