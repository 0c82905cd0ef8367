import shutil

import pytest

from tests.support.logs import ALWAYS, generate_log, get_day, get_time, write_csv

FORMULAS = ["=1+1", "+cmd", "-2", "@sum", "a;=1", 'say "hi",\nthere']


@pytest.fixture(scope="session")
def first_rows():
    rows = [row for row in generate_log(5, users=12, days=5) if row[1].date() <= get_day(4)]
    rows += [("=formulas", get_time(1, 1000 * n), query) for n, query in enumerate(FORMULAS)]
    return [*rows, ("night owl", get_time(4, 86_390), "red shoes"), ("003", get_time(2), " ")]


@pytest.fixture(scope="session")
def first_lake(cli, first_rows, tmp_path_factory):
    """Five days, labelled once. Tests that change a lake take `lake`, a copy."""
    directory = tmp_path_factory.mktemp("first")
    log = write_csv(directory / "log.csv", [*first_rows, first_rows[0]])
    result = cli("label", log, "--lake", directory / "lake", "--through", get_day(4), *ALWAYS)
    assert result.code == 0, result.stderr
    return directory / "lake"


@pytest.fixture
def lake(first_lake, tmp_path):
    return shutil.copytree(first_lake, tmp_path / "lake")
