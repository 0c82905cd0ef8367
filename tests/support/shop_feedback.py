"""Requests that show the items `a` and `b`, and feedback on them, as rows of a lake's tables."""

from etl.feedback.rules import FeedbackRules
from etl.ingest.row_hash import complete_rows
from etl.schemas import EVENTS, FEEDBACK
from safro.feedback_settings import FeedbackSettings
from tests.support.logs import get_time
from tests.support.tables import build_rows

WEEK_S = 7 * 86_400


def create_rules(**revenue_settings):
    return FeedbackRules(WEEK_S, {"revenue": FeedbackSettings(**revenue_settings)})


def create_request(search_id="s", user_id="ann", second=0, **columns):
    """`second` counts from the start of day 0. The item `c` is a candidate that is not shown."""
    ts = get_time(0, second)
    request = {"search_id": search_id, "user_id": user_id, "ts": ts, "day": ts.date(), "query": "q"}
    return request | {"item_ids": ["a", "b", "c"], "positions": [1, 2, None]} | columns


def create_order(amount, second=300, search_id="s", **columns):
    ts = None if second is None else get_time(0, second)
    order = {"search_id": search_id, "item_id": "a", "ts": ts, "day": ts and ts.date()}
    return order | {"feedback": {"revenue": amount}} | columns


def build_tables(orders, requests):
    """Return (feedback, events)."""
    pairs = ((FEEDBACK, orders), (EVENTS, requests))
    return [complete_rows(table, build_rows(table, rows)) for table, rows in pairs]
