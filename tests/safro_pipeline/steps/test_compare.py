import json
import shutil

import pytest

QUICK = ("--set", "training.policy_epochs=1", "--set", "training.reward_model_epochs=2")


@pytest.mark.slow
def test_compare_reports_guardrails_and_resumes_from_its_cache(cli, trained_lake, tmp_path):
    lake = shutil.copytree(trained_lake, tmp_path / "lake")
    command = (
        "compare",
        "--lake",
        lake,
        "--seeds",
        2,
        "--only",
        "best-fixed",
        "--world",
        0,
        *QUICK,
    )
    result = cli(*command, "--json")
    assert result.code == 0, result.stderr

    summary = json.loads(result.stdout)
    means = summary["means"]
    assert list(means) == ["production", "best-fixed", "default"]
    assert means["production"]["share_of_gain"] == {"value": 0, "low": 0, "high": 0}
    assert means["default"]["share_of_gain"]["value"] > 0
    assert summary["limits"] == {"click": 0.02, "long_play": 0.02, "watch_time": 0.02}
    for name in ("best-fixed", "default"):
        assert min(means[name][f"true_change:{n}"]["value"] for n in summary["limits"]) > -0.03
    assert 0 < means["default"]["simulated_retention"]["value"] < 1
    assert (lake / "comparison" / "methods.png").read_bytes().startswith(b"\x89PNG")

    (missing,) = lake.glob("comparison/runs/*/seed-1/production.json")
    missing.unlink()
    modified_times = {path: path.stat().st_mtime_ns for path in lake.glob("comparison/runs/*/*/*")}
    assert json.loads(cli(*command, "--json").stdout) == summary
    assert missing.exists()
    assert {path: path.stat().st_mtime_ns for path in modified_times} == modified_times

    assert cli("report", "--lake", lake).code == 0
    assert "<td>best-fixed</td>" in (lake / "report.html").read_text()


def test_unknown_policy_exits_2_and_lists_the_choices(cli_without_spark, format_1):
    result = cli_without_spark("compare", "--lake", format_1 / "lake", "--only", "ppo")
    assert result.code == 2
    assert "grpo-traf" in result.stderr
