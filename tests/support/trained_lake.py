import pytest

USERS, DAYS, EXPLORE = 2500, 10, 0.6


@pytest.fixture(scope="session")
def trained_lake(cli, tmp_path_factory):
    """A simulated log, labelled, with one evaluated run named `first`. Copy it to change it."""
    directory = tmp_path_factory.mktemp("trained")
    log, lake = directory / "log", directory / "lake"
    for command in (
        ("simulate", log, "--users", USERS, "--days", DAYS, "--explore", EXPLORE),
        ("label", log, "--lake", lake, "--set", "labels.related=lexical"),
        ("train", "--lake", lake, "--run-id", "first", "--set", "evaluation.min_query_users=5"),
    ):
        result = cli(*command)
        assert result.code == 0, result.stderr
    return lake
