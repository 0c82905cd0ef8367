"""`label --dry-run` and `arrived`, which need no JVM."""

import pytest

HEADER = "user_id,ts,query,item_id,position,score_click,score_bm25,click\n"


@pytest.fixture
def preview(cli_without_spark, tmp_path):
    def write_and_preview(content, *options):
        (tmp_path / "log.csv").write_text(content)
        arguments = tmp_path / "log.csv", "--lake", tmp_path / "lake", "--dry-run", *options
        result = cli_without_spark("label", *arguments)
        assert not (tmp_path / "lake").exists()
        return result

    return write_and_preview


def test_dry_run_shows_the_parsed_values(preview):
    result = preview(HEADER + "101.0,2026-03-01 10:00,lamp,a,1,0.5,2,t\n", "--set=timezone=Japan")
    assert result.code == 0
    assert "'101'" in result.stdout
    assert "2026-03-01T01:00:00+00:00" in result.stdout


def test_dry_run_names_scores_outside_the_transform_domain(preview):
    rows = [f"u,2026-03-01 10:00,lamp,i{n},{n},0.5,-{n}.5,0\n" for n in (1, 2, 3)]
    result = preview(HEADER + "".join(rows))
    assert result.code == 0
    assert "fusion.transforms" in result.stdout


@pytest.mark.parametrize("content", ["a,b\n1,2\n", HEADER + "u,soon,lamp,a,1,0.5,2,1\n"])
def test_dry_run_refuses_what_label_would(preview, content):
    assert preview(content).code == 2


def test_arrived_prints_only_the_paths_that_hold_files(cli_without_spark, tmp_path):
    for name in ("ready/part.csv", "pending/_SUCCESS"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    paths = [tmp_path / name for name in ("ready", "pending", "absent", "r*/*.csv")]
    assert cli_without_spark("arrived", *paths).stdout.split() == [str(paths[0]), str(paths[3])]
