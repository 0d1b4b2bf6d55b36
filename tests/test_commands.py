import sys

from studies import shop


def test_a_bundle_is_as_private_as_its_table(tmp_path, ccn, shop_model, monkeypatch):
    monkeypatch.setattr("ccn_tasks.fitting.fit.fit", lambda *given: shop_model.model_)
    shop(100).to_csv(table := tmp_path / "t.csv", index=False)
    table.chmod(0o600)
    ccn("fit", table, "--treatment", "arm", "--outcome", "spend", "-o", tmp_path / "bundle")
    assert {path.stat().st_mode & 0o77 for path in (tmp_path / "bundle").iterdir()} == {0}


def test_a_command_says_that_it_needs_the_full_install(ccn, monkeypatch):
    monkeypatch.setitem(sys.modules, "ccn_tasks.designs.from_table", None)
    assert "needs the full install" in ccn("fit", "t.csv", "--treatment", "a", "--outcome", "y", "-o", "b", fails=True)
