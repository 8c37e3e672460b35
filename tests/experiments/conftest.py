import pytest


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    """Drawing takes longer than these runs do. tests/report covers it."""
    for module in ("figures", "comparison", "run"):
        monkeypatch.setattr(f"fedpriv.report.{module}.can_draw", lambda: False)
