"""Real logs, labelled with settings alone. The totals come from an independent implementation."""

from statistics import fmean

import pytest

from safro.lake.manifest import Manifest
from tests.support.logs import ALWAYS, read_table


def count_rows(rows, **expected):
    return sum(all(row[name] == value for name, value in expected.items()) for row in rows)


def test_aol_log_gives_the_reference_totals(cli, real_data, tmp_path):
    columns = 'input.columns={user_id="AnonID", ts="QueryTime", query="Query"}'
    result = cli(
        "label", real_data / "aol-timing.tsv", "--lake", tmp_path, *ALWAYS, "--set", columns
    )
    assert "4,982 searches through 2006-05-30" in result.stderr
    labels = read_table(tmp_path, "labels")
    assert (len(labels), count_rows(labels, reformulated=True)) == (4982, 1689)
    assert (count_rows(labels, retained=True), count_rows(labels, retained=None)) == (2424, 87)
    assert (count_rows(labels, gap_s=None), count_rows(labels, baseline_s=3600)) == (365, 1116)
    known = [label["satisfaction"] for label in labels if label["retained"] is not None]
    assert fmean(known) == pytest.approx(0.247437, abs=1e-6)


def test_excite_log_gives_the_reference_totals(cli, real_data, tmp_path):
    options = [
        '--set=input.header=["user_id", "ts", "query"]',
        "--set=input.time_format=yyMMddHHmmss",
    ]
    log = real_data / "excite.log"
    result = cli("label", log, "--lake", tmp_path, "--through", "1997-09-17", *ALWAYS, *options)
    assert "533 rejected (empty_query 533)" in result.stderr
    labels = read_table(tmp_path, "labels")
    assert (len(labels), len({label["user_id"] for label in labels})) == (2245, 863)
    assert count_rows(labels, reformulated=True) == 962


def test_ubi_sample_is_read_whole(cli, real_data, tmp_path):
    log = real_data / "ubi-bulk.ndjson"
    result = cli("label", log, "--lake", tmp_path, *ALWAYS, "--set=input.format=ubi")
    manifest = Manifest.read(str(tmp_path))
    assert (manifest.ingest["log"].read, manifest.ingest["feedback"].read) == (473, 3448)
    assert "Feedback match rate" in result.stderr
    assert read_table(tmp_path, "labels")
