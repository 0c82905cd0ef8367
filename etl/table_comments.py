"""The comments that the Delta tables carry, from which docs/tables.md is generated."""

TABLE_COMMENTS = {
    "events": "Each distinct row of the search log, before any label rule.",
    "feedback": "Each distinct row of separately logged feedback.",
    "activity": "Each distinct visit, other than a search, that counts as a return.",
    "rejects": "Each distinct input row that could not be used.",
    "searches": "One row per search: a request, with its keystrokes and repeats removed.",
    "user_days": "One row per user and day with a search. No column depends on a later day.",
    "labels": "One row per search, with its satisfaction label.",
    "history": "Each recent user's features as of the last complete day, for serving.",
    "examples": "One row per labelled search of the training window, with its candidates.",
    "forgotten": "Keyed digests of the ids of forgotten users and of their searches.",
}

_ROW = {
    "ts": "When it happened, in UTC.",
    "day": "The day of `ts` in the lake's time zone.",
    "clock_us": "The logged wall-clock time in microseconds, if the log gave no time zone.",
    "row_hash": "A hash of every logged value but the time. With `ts` it identifies the row.",
}
_USER = {"user_id": "The user, in canonical spelling."}
_SEARCH = _USER | {
    "search_id": "The logged id of the first request, or a generated one. A log may reuse it.",
    "ts": "The time of the first request, in UTC.",
    "day": _ROW["day"],
    "query": "The text of the first request, as typed.",
}
_LABEL = {
    "gap_s": "Seconds until the user's next search; null if there is none in `labels.gap_days`.",
    "reformulated": "A related search followed within `labels.reformulation_s`.",
    "quick_switch": "An unrelated search followed within `labels.reformulation_s`.",
    "retained": "The user came back the next day; null while that is unknown.",
    "satisfaction": "The label, from 0 to 1; null while `retained` is.",
}
_CONTEXT = {"context": "The first request's `context_` values, by name; null if it has none."}
_AUTOMATED = {"automated": "The user made over `labels.automated_searches` searches that day."}

COLUMN_COMMENTS = {
    "events": _USER
    | _ROW
    | {
        "query": "The text, as typed.",
        "search_id": "The logged id of the request, if any.",
        "context": "The values of the `context_` columns, by name.",
        "weights": "The fusion weights that ranked the request.",
        "propensity": "The probability with which those weights were chosen.",
        "item_ids": "The candidates. A row of a flat log has one.",
        "positions": "Each candidate's position from 1; null if it was not shown.",
        "scores": "Each candidate's score, by objective.",
        "feedback": "Each candidate's feedback in the log itself, by objective.",
        "model": "The run that served the request, or `production`.",
        "rollout": "The id of the allocation under which it was served.",
        "explore": "The exploration rate that was in force.",
        "greedy_weights": "The weights that would have been served without exploration.",
        "objectives": "The name of each of `weights`, if they were logged.",
    },
    "feedback": _ROW
    | {
        "search_id": "The request that the feedback is for.",
        "item_id": "The result that it is for.",
        "user_id": "The user, if logged.",
        "feedback": "The amounts, by objective.",
        "event_id": "What tells an event from one that was sent again, if logged.",
    },
    "activity": _USER | _ROW,
    "rejects": _ROW
    | {
        "source": "The input: log, feedback or activity.",
        "reason": "Why the row was rejected.",
        "user_id": "The user, if one could be read.",
        "content": "The row as text.",
    },
    "searches": _SEARCH | _CONTEXT | {"last_ts": "The time of the last repeat of the request."},
    "user_days": _USER
    | _AUTOMATED
    | {
        "day": "The day, in the lake's time zone.",
        "searches": "The number of the user's searches.",
        "follow_ups": "Those that reformulated an earlier one of the same day.",
        "log_gap_sum": "The sum of log(1 + seconds) between the day's searches.",
        "own_baseline_s": "The quantile of the user's earlier gaps; null with too few of them.",
    },
    "labels": _SEARCH
    | _LABEL
    | _AUTOMATED
    | _CONTEXT
    | {
        "baseline_s": "The usual gap, in seconds, that `gap_s` is compared with.",
        "baseline_source": "Whose gaps gave the baseline: user, population or default.",
        "final": "Only late rows can still change the label.",
        "normalized_query": "`query` in NFKC form and lower case, with single spaces.",
        "next_query": "The text of the user's next search, as typed; null where `gap_s` is.",
    },
    "history": _USER
    | {
        "active_days_7": "Days with a search, of the last 7.",
        "active_days_28": "Days with a search, of the last 28.",
        "searches_7": "Searches in the last 7 days.",
        "searches_28": "Searches in the last 28 days.",
        "idle_days": "Days since the last search.",
        "follow_up_rate": "The share of searches that reformulated one of the same day.",
        "mean_log_gap": "The mean of log(1 + seconds) between searches on one day.",
    },
    "examples": _SEARCH
    | _LABEL
    | {
        "bucket": "A hash of the user id, which decides `split`.",
        "context": "The request's context, as JSON.",
        "history": "The user's features before the search, as float32 bytes.",
        "candidates": "The number of candidates.",
        "item_ids": "Their ids, sorted, as JSON.",
        "scores": "Float32 bytes [candidates, objectives].",
        "feedback": "Float32 bytes [candidates, objectives]; NaN where unknown.",
        "feedback_totals": "Float32 bytes [objectives]: the sums over all shown results.",
        "positions": "Int32 bytes [candidates]; 0 if not shown.",
        "weights": "Float32 bytes [objectives]: the logged weights; 0 for an unused objective.",
        "has_other_weights": "Whether a score that is not an objective also had a weight.",
        "propensity": "The probability of the weights; NaN if they fused other objectives.",
        "model": "The run that served the request.",
        "split": "train, validation or test. A user is always in the same one.",
        "shard": "A part of one day: the days since 1970 times 10,000, plus an index.",
    },
    "forgotten": {
        "digest": "BLAKE2b of the id, with the key in this table's directory.",
        "length": "The length of the id, to find it in a malformed line; null if unknown.",
        "day": "The day of a search; null for a user, or if unknown.",
        "ts": "The time of a search, which tells its feedback from that of a reused id.",
        "replaced": "Whether `--replace-day` has since replaced the log of the search's day.",
    },
}
USER_FEATURE_COMMENT = "From user_features.table: the value in the user's newest row of 28 days."
