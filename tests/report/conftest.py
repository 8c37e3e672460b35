import numpy as np
import pytest

from fedpriv.cli import main

HOSTILE = ("<script>alert(1)</script>", "=1+1", "$x^$ _a")


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Settings for a table whose classes have hostile names."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("data") / "table.csv"
    lines = [
        f"u{row % 40},{rng.normal(row % 3):.3f},{rng.normal():.3f},{HOSTILE[row % 3]}" for row in range(600)
    ]
    path.write_text("\n".join(["who,a,b,kind", *lines]))
    return [
        "data=table",
        f"data.path={path}",
        "data.label=kind",
        "data.user=who",
        "rounds=4",
        "runtime=inprocess",
    ]


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory, table):
    folder = tmp_path_factory.mktemp("run")
    assert main(["simulate", *table, "cohort=8", "eval.every=2", f"output={folder}"]) == 0
    return folder
