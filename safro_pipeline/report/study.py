"""The label study, for the page and for the terminal."""

from etl.jobs.study.kernel import GAP_NAMES
from safro_pipeline.analysis.study.result import LabelVariant, Study
from safro_pipeline.report import charts
from safro_pipeline.report.blocks import (
    Chart,
    Finding,
    ReportSection,
    ReportTable,
    Tone,
    format_interval,
    format_number,
)

TITLE = "Does the label predict retention?"
_TONES: dict[str, Tone] = {
    "predicts": "good",
    "predicts_via_activity": "good",
    "reversed": "bad",
    "no_gain": "bad",
}
_GAIN = "+z.2%"


def build_study_section(study: Study) -> ReportSection:
    """Return the study as a section of the report."""
    first, last = study.outcome_days
    contributions = {
        "prior activity and next-day return": study.beyond_prior,
        f"those, and activity up to D+{first - 1}": study.beyond_all,
    }
    gaps = {name: list(group.gaps.values()) for name, group in study.groups.items()}
    return ReportSection(
        TITLE,
        [
            Finding(_TONES.get(study.verdict, "unsure"), study.reason),
            f"{study.user_days:,} days of {study.users:,} users, {study.first_day} to "
            f"{study.last_day}. The outcome is the share of days D+{first} to D+{last} on which "
            "the user is active. Gain is the share of the squared error that the label removes, on "
            "held-out users. Intervals are 95%, over users.",
            ReportTable(
                "What the label adds",
                ["Beyond", "Gain", "Outcome, label 0 to 1"],
                [
                    [name, format_interval(part.gain, _GAIN), format_interval(part.slope, "+z.3f")]
                    for name, part in contributions.items()
                ],
            ),
            ReportTable(
                "Share of the outcome's variance explained",
                list(map(str.capitalize, study.explained)),
                [list(map(format_number, study.explained.values()))],
            ),
            _build_group_table(study),
            *([_build_behaviour_table(study)] if study.behaviours else []),
            [
                Chart(
                    "Time to the next search", lambda axes: charts.draw_bars(axes, GAP_NAMES, gaps)
                ),
                _build_alpha_chart([v for v in study.variants if v.setting == "alpha"]),
            ],
            ReportTable(
                "Other label settings, one at a time",
                ["Setting", "Mean label", "Paper's criterion", "Gain", "Change in gain"],
                [_format_variant_row(variant) for variant in study.variants],
            ),
        ],
    )


def _build_group_table(study: Study) -> ReportTable:
    groups = study.groups.values()
    rows = [
        ["searches", *(f"{group.searches:,}" for group in groups)],
        *(
            [rate.replace("_", " "), *(format_interval(getattr(group, rate)) for group in groups)]
            for rate in ("reformulated", "quick_switch", "satisfaction")
        ),
        *(
            [f"gap: {name}", *(format_number(group.gaps[name]) for group in groups)]
            for name in GAP_NAMES
        ),
    ]
    caption = "Users who returned in the outcome days, and users who did not"
    return ReportTable(caption, ["", *map(str.capitalize, study.groups)], rows)


def _build_behaviour_table(study: Study) -> ReportTable:
    rows = [
        [name, f"{group.searches:,}", *map(format_interval, (group.satisfaction, group.outcome))]
        for name, group in study.behaviours.items()
    ]
    return ReportTable("The label by behaviour", ["", "Searches", "Mean label", "Outcome"], rows)


def _build_alpha_chart(variants: list[LabelVariant]) -> Chart:
    alphas, gains = [v.value for v in variants], [v.gain for v in variants]
    return Chart("Gain in percent, by alpha", lambda axes: charts.draw_band(axes, alphas, gains))


def _format_variant_row(variant: LabelVariant) -> list[str]:
    return [
        f"labels.{variant.setting}={str(variant.value).lower()}",
        format_number(variant.mean),
        format_number(variant.correlation),
        format_interval(variant.gain, _GAIN),
        "current" if variant.current else format_interval(variant.change, _GAIN),
    ]
