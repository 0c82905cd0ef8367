"""`safro label` on logs with candidates: conflicts, weights, models and feedback."""

import json
import shutil

import pytest

from safro.lake.manifest import ArmRequests, Manifest
from tests.support.logs import ALWAYS, get_day, get_time, read_table, write_csv

PRODUCTION, CORRECTED = (0.8, -0.2), (0.5, 0.5)


def create_request(index, weights=PRODUCTION):
    """Return the request of user `index` on day 1. Its search id is shared with other users."""
    return {
        "user_id": f"u{index}",
        "ts": get_time(1, 100 * index).isoformat(),
        "query": "tea",
        "search_id": f"s{index % 10}",
        "weights": weights,
        "model": "run-1" if index % 4 else "production",
        "rollout": "r1",
        "results": [
            {"item_id": item, "position": rank, "score_click": 1 / rank, "score_price": 0.5}
            for rank, item in enumerate("ab", start=1)
        ],
    }


def write_requests(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


@pytest.fixture(scope="module")
def shared_ranked_lake(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranked")
    log = write_requests(directory / "log.jsonl", map(create_request, range(200)))
    result = cli("label", log, "--lake", directory / "lake", "--through", get_day(1), *ALWAYS)
    assert result.code == 0, result.stderr
    return directory / "lake"


@pytest.fixture
def ranked_lake(shared_ranked_lake, tmp_path):
    return shutil.copytree(shared_ranked_lake, tmp_path / "lake")


def test_manifest_counts_weights_and_models_despite_reused_ids(shared_ranked_lake):
    manifest = Manifest.read(str(shared_ranked_lake))
    assert (manifest.weight_counts, manifest.days[get_day(1)].searches) == (
        ((PRODUCTION, 200),),
        200,
    )
    assert manifest.days[get_day(1)].arms == (
        ArmRequests(rollout="r1", model="run-1", requests=150),
        ArmRequests(rollout="r1", model="production", requests=50),
    )


def test_corrected_day_is_refused_without_replace_day(cli, ranked_lake, tmp_path):
    before = Manifest.read(str(ranked_lake))
    log = write_requests(tmp_path / "log.jsonl", [create_request(n, CORRECTED) for n in range(50)])
    result = cli("label", log, "--lake", ranked_lake)
    assert (result.code, "--replace-day" in result.stderr) == (2, True)
    assert Manifest.read(str(ranked_lake)) == before

    assert cli("label", log, "--lake", ranked_lake, "--replace-day", get_day(1)).code == 0
    assert Manifest.read(str(ranked_lake)).weight_counts == ((CORRECTED, 50),)


def test_rare_conflict_is_counted(cli, ranked_lake, tmp_path):
    requests = [create_request(n, CORRECTED if n == 7 else PRODUCTION) for n in range(201)]
    log = write_requests(tmp_path / "log.jsonl", requests)
    assert cli("label", log, "--lake", ranked_lake).code == 0
    account = Manifest.read(str(ranked_lake)).ingest["log"]
    assert (account.duplicate, account.outcomes["conflict"], account.outcomes["search"]) == (
        199,
        1,
        1,
    )
    assert len(read_table(ranked_lake, "labels")) == 201


def test_feedback_is_matched_and_stored_once_without_relabelling(cli, ranked_lake, tmp_path):
    rows = [
        ("s3", "a", get_time(1, 310), 1),
        ("s3", "unlisted", get_time(1, 310), 1),
        ("s3", "a", get_time(9), 1),
        ("unknown", "a", get_time(1, 310), 1),
    ]
    clicks = write_csv(tmp_path / "clicks.csv", rows, ("search_id", "item_id", "ts", "click"))
    labels_version = Manifest.read(str(ranked_lake)).tables["labels"]
    for expected_kept in (4, 0):
        assert cli("label", "--feedback", clicks, "--lake", ranked_lake).code == 0
        manifest = Manifest.read(str(ranked_lake))
        assert (manifest.ingest["feedback"].kept, manifest.feedback_match_rate) == (
            expected_kept,
            0.25,
        )
    assert (manifest.tables["labels"], len(read_table(ranked_lake, "feedback"))) == (
        labels_version,
        4,
    )
