"""The result of `safro insights`, for the page and for the terminal.

Queries appear only in table cells, where the page interprets no character.
"""

from safro_pipeline.analysis.insights.result import (
    FALSE_DISCOVERY_RATE,
    RECENT_DAYS,
    FailingQuery,
    Insights,
    Regression,
)
from safro_pipeline.report.blocks import (
    Finding,
    ReportBlock,
    ReportSection,
    ReportTable,
    format_interval,
)

_TITLE = "Where search fails"
_MAX_ROWS = 10
_MAX_REWRITES = 3


def build_insights_section(insights: Insights | None) -> ReportSection:
    """Return the section with the worst queries, their rewrites and the regressions."""
    if insights is None:
        return ReportSection(_TITLE, ["Not analysed yet. `safro insights` needs only the labels."])
    return ReportSection(_TITLE, _build_query_blocks(insights) + _build_regression_blocks(insights))


def _build_query_blocks(insights: Insights) -> list[ReportBlock]:
    period = f"In the {insights.days} days through {insights.through}"
    if not insights.frequent_query_count:
        return [
            f"{period}, no query was typed by {insights.min_query_users} users, and rarer ones "
            "are personal data. Label a longer log, raise `--days`, or lower "
            "`evaluation.min_query_users`."
        ]
    scope = (
        f"{period}, queries typed by {insights.min_query_users} or more users: "
        f"{insights.frequent_query_count:,}."
    )
    finding: ReportBlock = "No query fails significantly more often than expected."
    if count := sum(query.significant for query in insights.queries):
        subject = "1 query fails" if count == 1 else f"{count} queries fail"
        finding = Finding("unsure", f"{subject} significantly more often than expected.")
    if not (queries := insights.queries[:_MAX_ROWS]):
        return [finding, scope]
    blocks: list[ReportBlock] = [
        finding,
        f"{scope} A search fails if its user soon rewrites it. Expected is the same users' rate "
        "on their other queries, and the excess counts the failures beyond that.",
        _build_query_table(queries),
    ]
    if any(query.rewrites for query in queries):
        blocks.append(_build_rewrite_table(queries))
    if insights.synonyms:
        blocks.append(
            f"Spelling and synonym candidates: {len(insights.synonyms):,}. "
            "`safro insights --synonyms csv` lists them."
        )
    return blocks


def _build_query_table(queries: list[FailingQuery]) -> ReportTable:
    rows = [
        [
            _escape_text(query.query),
            f"{query.searches:,}",
            f"{query.users:,}",
            f"{query.failure_rate:.0%}",
            f"{query.expected_rate:.0%}",
            format_interval(query.excess_failures, "z,.0f"),
            "yes" if query.significant else "no",
        ]
        for query in queries
    ]
    header = ["Query", "Searches", "Users", "Failed", "Expected", "Excess (95%)", "Significant"]
    return ReportTable("Worst queries", header, rows)


def _build_rewrite_table(queries: list[FailingQuery]) -> ReportTable:
    rows = [
        [
            "" if index else _escape_text(query.query),
            _escape_text(rewrite.query),
            f"{rewrite.users:,}",
            f"{rewrite.satisfied:,} of {rewrite.searches:,}",
        ]
        for query in queries
        for index, rewrite in enumerate(query.rewrites[:_MAX_REWRITES])
    ]
    header = ["Query", "Rewrite", "Users", "Then satisfied"]
    return ReportTable("What users typed next", header, rows, prose=True)


def _build_regression_blocks(insights: Insights) -> list[ReportBlock]:
    period = f"the {RECENT_DAYS} days through {insights.through}"
    if not insights.compared_count:
        return [
            f"A test for regressions needs {insights.min_query_users} users in {period}, and as "
            "many before them."
        ]
    scope = (
        f"Queries and segments tested: {insights.compared_count:,}, at a false discovery rate of "
        f"{FALSE_DISCOVERY_RATE:.0%}."
    )
    if not (regressions := insights.regressions):
        return [f"Nothing got worse in {period}. {scope}"]
    rows = [
        [
            _describe_subject(regression),
            f"{regression.searches:,}",
            f"{regression.earlier_rate:.1%}",
            f"{regression.recent_rate:.1%}",
            format_interval(regression.rise, "+z.1%"),
        ]
        for regression in regressions[:_MAX_ROWS]
    ]
    header = ["Query or segment", "Searches", "Failed before", "Failed now", "Rise (95%)"]
    subject = (
        "1 query or segment" if len(regressions) == 1 else f"{len(regressions)} queries or segments"
    )
    return [
        Finding("bad", f"{subject} got worse this week."),
        f"The week is {period}. {scope}",
        ReportTable("Regressions", header, rows),
    ]


def _describe_subject(regression: Regression) -> str:
    if regression.query is not None:
        return f"“{_escape_text(regression.query)}”"
    segments = [f"context_{name} = {value}" for name, value in regression.context.items()]
    return _escape_text(", ".join(segments)) or "all searches"


def _escape_text(text: str) -> str:
    """Return `text` with Python's escapes for control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
