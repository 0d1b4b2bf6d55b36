import pytest

from ccn_tasks.model import default


@pytest.fixture
def on_baseline(monkeypatch):
    """Stands every fit on the wide baseline, however small its table."""
    monkeypatch.setattr(default, "WIDE_ROWS", 0)
    monkeypatch.setattr(default.Default, "_baseline_wins_clearly", lambda self: True)
