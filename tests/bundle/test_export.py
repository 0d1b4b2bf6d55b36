import json
from itertools import count

import pytest

from ccn_tasks import load, storage
from ccn_tasks.bundle import export as exporting
from ccn_tasks.model.fitted import Fitted


class Killed(BaseException):
    pass


@pytest.fixture
def export(shop_model, monkeypatch):
    """Exports the model with a mark in place of each graph, to tell one export's files from another's."""
    (fitted,) = (value for value in vars(shop_model).values() if isinstance(value, Fitted))

    def run(location, mark=b"", rules=()):
        monkeypatch.setattr(exporting, "build_graphs", lambda _: dict.fromkeys(("model.onnx", "ensemble.onnx"), mark))
        return exporting.export(fitted, location, suite={"expectations": list(rules)})

    return run


def cap(age):
    return {"type": "expect_column_values_to_be_between", "kwargs": {"column": "age", "max_value": age}}


@pytest.mark.parametrize("remote", [False, True])
def test_a_kill_at_any_step_leaves_one_whole_bundle(remote, export, tmp_path, monkeypatch):
    def dying(step, left):
        def run(*arguments):
            if next(left) < 0:
                raise Killed
            return step(*arguments)

        return run

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    seen = []
    for steps in count():
        export(place := f"{'memory:/' * remote}{tmp_path}/{steps}", b"old", [cap(1)])
        with monkeypatch.context() as patch:
            left = count(steps - 1, -1)
            for name in ("move", "copy", "remove"):
                patch.setattr(storage, name, dying(getattr(storage, name), left))
            try:
                export(place, b"new", [cap(2)])
                break
            except Killed:
                pass
        bundle = load(place)
        seen.append((bundle.graph, bundle.suite["expectations"][-1]["kwargs"]["max_value"]))
        export(place, b"end", [cap(3)])
        assert [rule for rule in load(place).suite["expectations"] if "meta" not in rule] == [cap(3)]
        assert not storage.exists(f"{place}/.next/manifest.json")
    assert list(dict.fromkeys(seen)) == [(b"old", 1), (b"new", 2)]


def test_edits_outlive_exports_and_the_studys_rules_follow_the_study(export, tmp_path):
    export(tmp_path, rules=[cap(90)])
    suite = json.loads((tmp_path / "expectations.json").read_text())
    rules = suite["expectations"]
    next(rule for rule in rules if rule["type"].endswith("between"))["severity"] = "critical"
    rules.remove(next(rule for rule in rules if rule["type"].endswith("not_be_null")))
    rules.append(cap(60))
    (tmp_path / "expectations.json").write_text(json.dumps(suite))
    expected = sorted(map(storage.fingerprint, (cap(80) if rule == cap(90) else rule for rule in rules)))
    for _ in range(2):
        export(tmp_path, rules=[cap(80)])
        assert sorted(map(storage.fingerprint, load(tmp_path).suite["expectations"])) == expected


def test_a_suite_too_damaged_to_merge_is_set_aside(export, tmp_path):
    export(tmp_path)
    (tmp_path / "expectations.json").write_text("[")
    export(tmp_path)
    assert [path.read_text() for path in tmp_path.glob("expectations.edited-*")] == ["["]
    assert load(tmp_path).edits is None
