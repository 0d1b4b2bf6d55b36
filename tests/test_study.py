import pytest

from ccn_tasks import InputError
from ccn_tasks.data.study.arms import Arms
from ccn_tasks.decision.expressions.scope import Vocabulary
from ccn_tasks.study import read_study

BASE = "table: data/t.csv\ntreatment: arm\noutcome: spend\n"


def study(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    return read_study(tmp_path / "study.yaml")


def test_values_stay_as_typed_and_paths_start_at_the_file(tmp_path):
    found = study(
        tmp_path, BASE + "reference: no\nignore: 007\nid:\nutility: {0: y, 1: y - 4}\nsettings: {alpha: 1e-3}"
    )
    assert (found.reference, found.ignore, found.id, found.settings.alpha) == ("no", ["007"], None, 0.001)
    assert found.utility == {"0": "y", "1": "y - 4"}
    assert found.table == str(tmp_path / "data" / "t.csv")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE.replace("outcome", "outcom"), 'key "outcom" is not known. Did you mean "outcome"'),
        (BASE + "settings: {sead: 1}", '"settings.sead" is not known. Did you mean "seed"'),
        (BASE + "operations: {inbx: a}", 'Did you mean "inbox"'),
        (BASE + "seed: 1", 'belongs under "settings"'),
        (BASE + "settings: {learner: X}", "learner must be one of"),
        (BASE + "repetitions: many", '"repetitions" is wrong'),
        (BASE + "outcome: other", 'key "outcome" is repeated on line 4'),
        (BASE + "utility: y +", "cannot be read"),
        ("table: t.csv", 'key "treatment" is missing'),
        ("table: [", "not valid YAML"),
        ("", "there are none"),
    ],
)
def test_slips_are_explained(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        study(tmp_path, text)


def test_a_campaigns_keys_reach_the_scores_and_rules_only_the_evaluation(tmp_path):
    text = """reasons: 2
eligible: {call: [age > 18, region == "EU"]}
rule:
  today: where(vip, "call", "none")
"""
    found = study(tmp_path, BASE + text)
    known = Vocabulary(Arms(("none", "call"), 0))
    scored = found.request.goal(known, found.policy)
    assert (found.personal, found.request.reasons) == ({"age": (), "region": ("EU",), "vip": ()}, 2)
    assert scored.describe()["eligible"] == {"call": ["age > 18", 'region == "EU"']}
    assert (list(found.policy.goal(known, found.rule).rules), scored.rules) == (["today"], {})


@pytest.mark.parametrize("text", ["a: [Ada Byron\nb: c", "a: *Ada", "Ada Byron: 1815", "Ada: 1\nAda: 2", "a: Ada: b"])
def test_the_lines_of_a_bad_file_stay_out_of_logs(tmp_path, text):
    with pytest.raises(InputError) as caught:
        study(tmp_path, text)
    assert "Ada" not in caught.value.public
