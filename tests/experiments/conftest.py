import pytest


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    """Drawing takes longer than these runs do. tests/report covers it."""
    for module in ("report.figures", "experiments.report", "report.run"):
        monkeypatch.setattr(f"fedpriv.{module}.can_draw", lambda: False)
