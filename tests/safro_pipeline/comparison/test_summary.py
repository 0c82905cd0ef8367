import pytest

from safro_pipeline.comparison.plots import write_plots
from safro_pipeline.comparison.section import build_comparison_overview, build_comparison_section
from safro_pipeline.comparison.summary import ComparisonSummary, SeedResults
from safro_pipeline.report.blocks import ReportTable
from training.comparison.variants import VARIANTS


def create_results(**ndcgs):
    return SeedResults({name: [{"ndcg": v} for v in values] for name, values in ndcgs.items()})


def create_summary(names, **fields):
    metrics = dict.fromkeys(("ndcg", "reward_model", "judge", "simulated_retention"), 0.5)
    results = SeedResults({name: [metrics | {"change:click": -0.012}] * 2 for name in names})
    return ComparisonSummary(
        through=None,
        searches=1000,
        seeds=2,
        world=None,
        learning_rates={},
        means=results.compute_means(),
        differences=results.compute_differences(),
        claims=results.evaluate_claims(),
        **fields,
    )


def test_differences_are_paired_by_seed():
    results = create_results(default=[0.1, 0.5, 0.9], paper=[0.2, 0.6, 1.0])
    mean = results.compute_means()["default"]["ndcg"]
    assert mean.high - mean.value == pytest.approx(4.303 * 0.4 / 3**0.5, abs=1e-3)
    difference = results.compute_differences()["paper"]["ndcg"]
    assert (difference.low, difference.high) == pytest.approx((0.1, 0.1))


@pytest.mark.parametrize(
    ("auro", "expected"),
    [
        ([0.40, 0.41, 0.39], "held"),
        ([0.60, 0.61, 0.59], "failed"),
        ([0.3, 0.5, 0.6], "within noise"),
    ],
)
def test_claim_verdict_requires_interval_excluding_zero(auro, expected):
    (claim,) = create_results(paper=[0.5] * 3, auro=auro).evaluate_claims()
    assert claim.ruling == expected


@pytest.mark.parametrize("build_section", [build_comparison_section, build_comparison_overview])
def test_sections_show_each_policys_guardrail_changes(build_section):
    section = build_section(create_summary(["production", "default"], limits={"click": 0.02}))
    rows = [row for block in section.blocks if isinstance(block, ReportTable) for row in block.rows]
    assert ["default", "-1.2% ±0.0%"] in rows


def test_plots_of_sweeps_that_were_not_run_are_removed(tmp_path):
    def list_plots(names):
        write_plots(create_summary(names), str(tmp_path))
        return sorted(path.name for path in tmp_path.iterdir())

    assert list_plots(VARIANTS) == ["methods.png", "sweeps.png", "trade-off.png"]
    assert list_plots(["production", "default"]) == ["methods.png"]
