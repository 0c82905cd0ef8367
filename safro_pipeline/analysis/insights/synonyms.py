"""Spelling and synonym candidates among the rewrites, and their Solr synonym file."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal

import pyarrow as pa
from rapidfuzz.distance import OSA

from safro.text import FIRST_IDEOGRAPH
from safro_pipeline.analysis.insights.result import SynonymCandidate

_MIN_USERS = 5
_MIN_USER_SHARE = 0.1  # of the users of the query
_MIN_SATISFIED_SHARE = 0.5
_MAX_SPELLING_EDITS = 2
_CHARACTERS_PER_EDIT = 4
# Text without spaces is compared by character.
_TOKEN = re.compile(rf"[{chr(FIRST_IDEOGRAPH)}-\U0010ffff]|[^ {chr(FIRST_IDEOGRAPH)}-\U0010ffff]+")


def select_candidates(queries: pa.Table, rewrites: pa.Table) -> Iterator[SynonymCandidate]:
    """Yield the rewrites that could stand for their query, from the tables of `FailureSums`."""
    user_counts = dict(zip(queries["query"].to_pylist(), queries["users"].to_pylist(), strict=True))
    for row in rewrites.to_pylist():
        query, rewrite = row.pop("previous_query"), row.pop("query")
        if (
            row["users"] >= max(_MIN_USERS, _MIN_USER_SHARE * user_counts[query])
            and row["satisfied"] >= _MIN_SATISFIED_SHARE * row["searches"]
            and (kind := classify_rewrite(query, rewrite))
        ):
            yield SynonymCandidate(query=query, rewrite=rewrite, kind=kind, **row)


def classify_rewrite(query: str, rewrite: str) -> Literal["spelling", "synonym"] | None:
    """Return None if `rewrite` only adds, drops or reorders words, or changes a number."""
    query_tokens, rewrite_tokens = _TOKEN.findall(query), _TOKEN.findall(rewrite)
    removed = "".join(token for token in query_tokens if token not in rewrite_tokens)
    added = "".join(token for token in rewrite_tokens if token not in query_tokens)
    if not (removed and added) or re.findall(r"\d+", removed) != re.findall(r"\d+", added):
        return None
    max_edits = min(_MAX_SPELLING_EDITS, max(len(removed), len(added)) // _CHARACTERS_PER_EDIT)
    return "spelling" if OSA.distance(removed, added) <= max_edits else "synonym"


def format_solr_rules(candidates: Sequence[SynonymCandidate]) -> Iterator[str]:
    """Yield a rule per candidate that expands its query, which still matches itself."""
    for candidate in candidates:
        texts = (candidate.query, candidate.rewrite)
        # Lucene refuses the whole file if a term has no token.
        if all(text.isprintable() and any(map(str.isalnum, text)) for text in texts):
            query, rewrite = (re.sub(r"[\\,=#]", r"\\\g<0>", text) for text in texts)
            yield f"{query} => {query}, {rewrite}"
