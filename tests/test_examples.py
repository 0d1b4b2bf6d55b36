"""The examples in docstrings. They share a fitted `model` of the shop, its bundle's `folder`, and four `people`."""

import doctest
import importlib
from pathlib import Path

import pytest
from studies import shop

import ccn_tasks

PACKAGE = Path(ccn_tasks.__file__).parent
SCORING = ("answers.py", "arrays.py", "bundle", "cohorts", "decision", "evaluation", "outcome")
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.relative_to(PACKAGE).parts[0] in SCORING and ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", MODULES)
def test_the_examples_print_what_they_show(name, shop_model, shop_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    people = shop(4).drop(columns=["arm", "spend"]).assign(id=list("abcd"), age=[25, 35, 55, 65])
    given = {"load": ccn_tasks.load, "model": shop_model, "folder": shop_bundle, "people": people}
    results = doctest.testmod(importlib.import_module(name), extraglobs=given, optionflags=doctest.ELLIPSIS)
    assert results.attempted
    assert not results.failed
