"""The statistics of `safro insights`, on simulated labels."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from safro.text import normalize_query
from safro_pipeline.analysis.insights.result import SynonymCandidate
from safro_pipeline.analysis.insights.synonyms import (
    classify_rewrite,
    format_solr_rules,
    select_candidates,
)
from tests.support.failure_logs import (
    PLANTED,
    REWRITE,
    generate_attempts,
    list_queries,
    list_regressions,
    mark_recent,
    plant_query,
    raise_rate,
    simulate_searches,
    sum_logs,
)


def add_heavy_user(attempts, is_recent, rate):
    """One user types "query 5" 500 times, in one period."""
    rows = attempts[mark_recent(attempts) == is_recent].head(500)
    return pd.concat([attempts, rows.assign(user_id="heavy", query="query 5", rate=rate)])


@pytest.fixture(scope="module")
def sums(spark):
    rng = np.random.default_rng(0)
    attempts = generate_attempts(rng, 6000)
    is_impatient = (attempts["rate"] > 0.35) & (attempts.index % 3 == 0)
    logs = {
        "planted": plant_query(attempts, factor=2.5),
        "heavy failing user": add_heavy_user(attempts, is_recent=True, rate=1),
        "heavy satisfied user": add_heavy_user(attempts, is_recent=False, rate=0),
        "impatient users": attempts.assign(query=attempts["query"].mask(is_impatient, PLANTED)),
        "segment": raise_rate(attempts, mark_recent(attempts) & (attempts["device"] == "web"), 2.5),
        "query": raise_rate(attempts, mark_recent(attempts) & (attempts["query"] == "query 2"), 4),
    }
    results = sum_logs(spark, [simulate_searches(rng, each) for each in logs.values()])
    return dict(zip(logs, results, strict=True))


def test_planted_query_is_first_with_its_rewrite(sums):
    first, *others = list_queries(sums["planted"])
    assert (first.query, first.searches, first.significant) == (PLANTED, 200, True)
    assert first.excess_failures.low < 200 * 0.2 * 1.5 < first.excess_failures.high
    assert [(each.query, each.satisfied) for each in first.rewrites] == [
        (REWRITE, first.rewrites[0].searches)
    ]
    assert not any(query.significant for query in others)
    candidates = select_candidates(sums["planted"].queries, sums["planted"].rewrites)
    assert [(c.query, c.rewrite, c.kind) for c in candidates] == [(PLANTED, REWRITE, "spelling")]


@pytest.mark.parametrize("log", ["heavy failing user", "heavy satisfied user", "impatient users"])
def test_unusual_users_cause_no_finding(sums, log):
    assert not any(query.significant for query in list_queries(sums[log]))
    assert list_regressions(sums[log]) == []


def test_regression_of_a_segment_names_no_other_segment(sums):
    contexts = [regression.context for regression in list_regressions(sums["segment"])]
    assert [context for context in contexts if "device" in context] == [{"device": "web"}]


def test_regression_of_a_query_names_no_other_query(sums):
    (regression,) = (each for each in list_regressions(sums["query"]) if each.query)
    assert regression.query == "query 2"
    assert regression.rise.low > 0
    assert regression.rise.value == pytest.approx(regression.recent_rate - regression.earlier_rate)


@pytest.mark.slow
@pytest.mark.ci
def test_planted_queries_are_found_and_false_regressions_are_rare(spark):
    rng, log_count = np.random.default_rng(1), 40
    logs = [generate_attempts(rng) for _ in range(log_count)]
    results = sum_logs(
        spark, [simulate_searches(rng, log) for log in [*logs, *map(plant_query, logs)]]
    )
    assert sum(bool(list_regressions(each)) for each in results[:log_count]) <= 0.05 * log_count
    top_three = ([query.query for query in list_queries(each)[:3]] for each in results[log_count:])
    assert sum(PLANTED in queries for queries in top_three) >= 0.9 * log_count


@pytest.mark.parametrize(
    ("query", "rewrite", "expected"),
    [
        ("iphnoe case", "iphone case", "spelling"),
        ("note book", "notebook", "spelling"),
        ("red couch", "red sofa", "synonym"),
        ("cat food", "car food", "synonym"),
        ("番茄炒蛋", "西红柿炒蛋", "synonym"),
        ("shoes", "red shoes", None),
        ("red shoes", "shoes", None),
        ("shoes red", "red shoes", None),
        ("iphone 14", "iphone 15", None),
        ("红烧肉", "红烧肉做法", None),
    ],
)
def test_classify_rewrite(query, rewrite, expected):
    assert classify_rewrite(query, rewrite) == expected


def parse_solr_rule(line):
    """Return the terms of each side, as Lucene's SolrSynonymParser splits them."""
    sides, index = [[""]], 0
    while index < len(line) and not line.startswith("#"):
        step = 2 if line[index] == "\\" or line.startswith("=>", index) else 1
        token, index = line[index : index + step], index + step
        if token == "=>":
            sides.append([""])
        elif token == ",":
            sides[-1].append("")
        else:
            sides[-1][-1] += token[-1]
    return [[term.strip() for term in side] for side in sides]


QUERIES = st.text("ab红 ,=>#\\\n\0").map(normalize_query)


@given(QUERIES, QUERIES)
def test_solr_rule_parses_to_its_two_queries(query, rewrite):
    counts = dict.fromkeys(("users", "searches", "satisfied"), 5)
    candidate = SynonymCandidate(query=query, rewrite=rewrite, kind="synonym", **counts)
    is_valid = all("\0" not in text and set(text) & set("ab红") for text in (query, rewrite))
    expected = [[[query], [query, rewrite]]] if is_valid else []
    assert list(map(parse_solr_rule, format_solr_rules([candidate]))) == expected
