"""The label rules in plain Python, one request at a time. It shares no code with the product."""

import math
import unicodedata
from collections import defaultdict
from datetime import timedelta
from itertools import pairwise, takewhile
from statistics import median
from zoneinfo import ZoneInfo

DAY = timedelta(days=1)


def normalize_text(query):
    return " ".join(unicodedata.normalize("NFKC", query).lower().split())


def get_seconds(earlier, later):
    return round(later.timestamp() - earlier.timestamp(), 6)


def get_sort_key(row):
    _, ts, query, search_id = row
    return ts, normalize_text(query), search_id is None, search_id, query


def drop_continuations(rows):
    """Return, in order, (user, time, query) of the rows that start a request."""
    requests, previous_by_id = [], {}
    for user, ts, query, search_id in sorted({(*row, None)[:4] for row in rows}, key=get_sort_key):
        previous = search_id and previous_by_id.get((user, search_id))
        previous_by_id[user, search_id] = (ts, query)
        if not previous or previous[1] != query or get_seconds(previous[0], ts) > 3600:
            requests.append((user, ts, query))
    return requests


def is_keystroke(request, later_requests, limit_s):
    ts, text, _ = request
    soon = list(takewhile(lambda other: get_seconds(ts, other[0]) <= limit_s, later_requests))
    if soon and soon[0][1] != text and soon[0][1].startswith(text):
        return True
    return any(other[1] != text and 0 < get_seconds(ts, other[0]) < limit_s for other in soon)


def find_reference_searches(requests, settings):
    """Return one user's ordered (time, query) pairs as searches."""
    ordered = [(ts, normalize_text(query), query) for ts, query in requests]
    searches = []
    for index, (ts, text, query) in enumerate(ordered):
        if is_keystroke(ordered[index], ordered[index + 1 :], settings.keystroke_s):
            continue
        last = searches[-1] if searches else None
        if last and last["text"] == text and get_seconds(last["last"], ts) <= settings.repeat_s:
            last["last"] = ts
        else:
            searches.append({"ts": ts, "last": ts, "text": text, "query": query})
    return searches


def compute_percentile(values, quantile):
    values = sorted(values)
    position = quantile * (len(values) - 1)
    low, high = values[math.floor(position)], values[math.ceil(position)]
    return low + (position - math.floor(position)) * (high - low)


def compute_user_baseline(searches, day, settings):
    window = [s["ts"] for s in searches if day - settings.baseline_days * DAY <= s["day"] < day]
    gaps = [get_seconds(first, second) for first, second in pairwise(window)]
    if len(gaps) < settings.baseline_min_gaps:
        return None
    return round(compute_percentile(gaps, settings.quantile), 6)


def is_thin(day, users, settings):
    if not users.get(day) or day in settings.bad_days:
        return True
    earlier = [day - 7 * week * DAY for week in range(1, settings.thin_weeks + 1)]
    logged = [other for other in earlier if any(other - 7 * DAY < d <= other for d in users)]
    counts = [len(users.get(other, ())) for other in logged]
    if not counts or median(counts) < settings.thin_min_users:
        return False
    return len(users[day]) < settings.thin_share * median(counts)


def compute_reference_labels(rows, through, settings, timezone="UTC", related=None, activity=()):
    """Return labels by (user, time, query), for `rows` (user, time, query[, search id]).

    `activity` holds (user, time) pairs, and `related(first, second)` defaults to always true.
    """

    def to_day(ts):
        return ts.astimezone(ZoneInfo(timezone)).date()

    requests = defaultdict(list)
    for user, ts, query in drop_continuations(rows):
        if to_day(ts) <= through:
            requests[user].append((ts, query))
    by_user = {user: find_reference_searches(own, settings) for user, own in requests.items()}
    users = {}
    for user, searches in by_user.items():
        for search in searches:
            search["day"] = to_day(search["ts"])
            users.setdefault(search["day"], set()).add(user)
    own = {
        (user, day): compute_user_baseline(by_user[user], day, settings)
        for day in users
        for user in users[day]
    }
    visits = {(user, to_day(ts)) for user, ts in activity} | set(own)

    labels = {}
    for user, searches in by_user.items():
        for search, after in zip(searches, [*searches[1:], None], strict=True):
            day, gap, quick = search["day"], None, False
            if after and after["day"] <= day + settings.gap_days * DAY:
                gap = get_seconds(search["ts"], after["ts"])
            if after and after["text"] != search["text"]:
                quick = get_seconds(search["last"], after["ts"]) <= settings.reformulation_s
            reformulated = quick and (related is None or related(search["text"], after["text"]))

            others = [math.floor(own[u, day] + 0.5) for u in users[day] if own[u, day] is not None]
            if own[user, day] is not None:
                baseline, source = own[user, day], "user"
            elif len(others) >= settings.baseline_min_users:
                baseline, source = median(others), "population"
            else:
                baseline, source = settings.baseline_default_s, "default"
            baseline = max(baseline, settings.baseline_floor_s)

            span = [day + n * DAY for n in range(settings.retention_days + 1)]
            retained = satisfaction = None
            if span[-1] <= through and not any(is_thin(d, users, settings) for d in span):
                retained = any((user, later) in visits for later in span[1:])
                term = 0 if gap is None else math.exp(-gap / baseline / settings.temperature)
                satisfaction = settings.alpha * term + (1 - settings.alpha) * retained
                if reformulated or (quick and not settings.quick_switch_satisfies):
                    satisfaction = 0.0
            same_day = sum(other["day"] == day for other in searches)
            labels[user, search["ts"], search["query"]] = {
                "day": day,
                "gap_s": gap,
                "normalized_query": search["text"],
                "next_query": None if gap is None else after["query"],
                "baseline_s": baseline,
                "baseline_source": source,
                "reformulated": reformulated,
                "quick_switch": quick and not reformulated,
                "retained": retained,
                "satisfaction": satisfaction,
                "final": day + max(settings.gap_days, settings.retention_days) * DAY <= through,
                "automated": same_day > settings.automated_searches,
            }
    return labels
