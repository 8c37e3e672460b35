import pytest

from tests.data.tables import clean_rows, load, result, write


@pytest.fixture
def file(tmp_path):
    return tmp_path / "people.csv"


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    return result(load(write(tmp_path_factory.mktemp("clean") / "people.csv", clean_rows())))
