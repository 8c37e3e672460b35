import numpy as np
import pytest

from tests.support import simulate

BASE = ("runtime=inprocess", "privacy=none", "seed=0", "rounds=15", "server=sgd", "server.average=0")


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """From settings to the folder of a finished run."""
    return lambda *overrides: simulate(tmp_path_factory.mktemp("run"), *overrides, base=BASE).folder.path


@pytest.fixture(scope="session")
def sales(tmp_path_factory):
    """Price is 5,000 + 100 × size, plus or minus 300 by seller. Large ones are of a kind like a formula."""
    rows = ["seller,size,price,kind"]
    for number, size in enumerate(np.random.default_rng(0).uniform(0, 20, 600).round(2)):
        seller = number % 30
        kind = "=1+1" if size > 10 else "small"
        rows.append(f"s{seller},{size},{5000 + 100 * size + (300 if seller % 2 else -300):.0f},{kind}")
    path = tmp_path_factory.mktemp("data") / "sales.csv"
    path.write_text("\n".join(rows))
    return ("data=table", f"data.path={path}", "data.user=seller", "data.columns=size", "train.lr=0.2")


@pytest.fixture(scope="session")
def prices(train, sales):
    return train(*sales, "data.label=price", "data.task=regression", "data.hold_out=rows")


@pytest.fixture(scope="session")
def kinds(train, sales):
    return train(*sales, "data.label=kind")
