"""Mappings, ids, candidates and context."""

import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from etl.ingest.assignments import read_assignment_rows
from etl.settings import FileSettings
from safro.context import fold_context_name, normalize_context_value
from safro.errors import LogFormatError
from safro.identity import DEFAULT_ANONYMOUS_IDS
from tests.support.ingest import format_json_lines, parse_inputs, parse_log

REQUEST = {"user_id": "u", "ts": "2026-03-13T09:00:00Z", "query": "q", "search_id": "s"}
RESULT = {"item_id": "01", "position": 1, "score_click": 0.5, "score_buy": 1234.25, "click": 1}


@pytest.fixture(params=["json", "parquet"])
def parse_records(request, tmp_path):
    """Parse records that are saved as JSON Lines, or as Parquet."""

    def write_and_parse(records, **settings):
        if request.param == "json":
            (tmp_path / "log").write_text(format_json_lines(records))
        else:
            pq.write_table(pa.Table.from_struct_array(pa.array(records)), tmp_path / "log")
        return parse_log(tmp_path, **settings)

    return write_and_parse


def test_every_shape_of_one_request_is_the_same_event(tmp_path):
    extras = {"weights": [0.25, 0.75], "propensity": 0.5, "context_age": 12.5}
    nested = REQUEST | extras | {"results": [RESULT]}
    flat = REQUEST | extras | RESULT | {"context_added_later": None}
    (tmp_path / "a.jsonl").write_text(format_json_lines([nested, flat]))
    pq.write_table(pa.Table.from_pylist([nested]), tmp_path / "nested.parquet")
    pq.write_table(pa.Table.from_pylist([flat]), tmp_path / "flat.parquet")
    (tmp_path / "decimal commas.csv").write_text(
        "USER_ID;TS;QUERY;SEARCH_ID;WEIGHTS;PROPENSITY;CONTEXT_AGE;ITEM_ID;POSITION;"
        "SCORE_CLICK;SCORE_BUY;CLICK\n"
        "u;2026-03-13 09:00;q;s;0,25|0,75;0,5;12,5;01;1;0,5;1.234,25;TRUE\n"
    )
    log = parse_log(tmp_path)
    assert (len(log.rows), log.statistics.objectives) == (5, ["click", "buy"])
    assert len(set(log.list_values("row_hash", "ts"))) == 1
    assert log.list_values("item_ids", "positions", "weights")[0] == (["01"], [1], [0.25, 0.75])
    assert log.list_values("scores")[0] == {"click": [0.5], "buy": [1234.25]}
    assert log.list_values("feedback", "context")[0] == ({"click": [1]}, {"age": "12.5"})


def test_mapping_reaches_nested_fields(parse_records):
    record = {"who": {"id": 1234567890123456789}, "at": 1773392400000, "request": {"text": "q"}}
    record["hits"] = [{"doc": {"id": "a"}, "rank": 1, "bm25": 2.5}, {"doc": {"id": "b"}, "bm25": 1}]
    columns = {"user_id": "who.id", "ts": "at", "query": "request.text", "results": "hits"}
    columns |= {"item_id": "hits.doc.id", "position": "rank", "score_text": "hits[].bm25"}
    log = parse_records([record], columns=columns)
    assert log.list_values("user_id", "query") == [("1234567890123456789", "q")]
    assert log.list_values("item_ids", "positions") == [(["a", "b"], [1, None])]
    assert log.list_values("scores") == [{"text": [2.5, 1]}]


def test_nested_field_matches_without_a_mapping(parse_records):
    record = {"user": {"id": "u"}, "ts": 1773392400, "query": "q", "context": {"os": "ios"}}
    assert parse_records([record]).list_values("user_id", "context") == [("u", {"os": "ios"})]


def test_mapping_reaches_name_value_arrays(parse_records):
    fields = [{"name": "source", "value": "app"}, {"name": "query", "value": "ink"}]
    records = [REQUEST | {"fields": entries} for entries in ([], fields, None, fields[:1])]
    log = parse_records(records, columns={"query": "fields.query", "context_a": "fields.source"})
    assert log.list_values("query", "context") == [("ink", {"a": "app"})]
    assert log.statistics.rejected == {"empty_query": 3}


def test_ga4_export_is_read_with_the_documented_mapping(parse_records):
    parameters = [
        {"key": "ga_session_number", "value": {"string_value": None, "int_value": 3}},
        {"key": "search_term", "value": {"string_value": "ink", "int_value": None}},
    ]
    record = {"user_id": None, "user_pseudo_id": "1234567890.1773392400"}
    record |= {"event_timestamp": 1773392400000000, "event_params": parameters}
    columns = {
        "user_id": ["user_id", "user_pseudo_id"],
        "ts": "event_timestamp",
        "query": "event_params.search_term",
        "context_session": "event_params.ga_session_number.int_value",
        "context_device": "device.category",
    }
    log = parse_records([record | {"device": {"category": "mobile"}}], columns=columns)
    assert log.list_values("user_id", "query", "context") == [
        ("1234567890.1773392400", "ink", {"device": "mobile", "session": "3"})
    ]


def test_mapping_reaches_maps_and_json_text(tmp_path):
    table = pa.table({"ts": [1773392400], "payload": ['{"who": {"id": 7}}']})
    properties = pa.array([[("q.text", "ink")]], pa.map_(pa.string(), pa.string()))
    pq.write_table(table.append_column("properties", properties), tmp_path / "log")
    log = parse_log(tmp_path, columns={"user_id": "payload.who.id", "query": "properties.q.text"})
    assert log.list_values("user_id", "query") == [("7", "ink")]


def test_empty_mapping_ignores_a_column(parse_records):
    log = parse_records([REQUEST | RESULT], columns={"search_id": "", "score_buy": ""})
    assert log.list_values("search_id", "scores") == [(None, {"click": [0.5]})]


def test_placeholder_user_falls_back_to_the_next_mapped_column(parse_records):
    users = [("NA", "c1"), ("anonymous", "c2"), ("0", "(not set)"), (None, "007"), ("-", None)]
    records = [REQUEST | {"uid": uid, "cookie": cookie} for uid, cookie in users]
    log = parse_records(records, columns={"user_id": ["uid", "cookie"]})
    assert log.list_values("user_id") == ["NA", "c2", "007"]
    assert log.statistics.rejected == {"no_user": 2}


def test_anonymous_ids_setting_replaces_the_default(parse_records):
    records = [REQUEST | {"user_id": user} for user in ("0", "Bot")]
    assert parse_records(records, anonymous_ids=["bot"]).list_values("user_id") == ["0"]


def test_null_marker_is_null_as_search_id_and_text_as_query(parse_records):
    log = parse_records([REQUEST | {"search_id": "null", "query": "null"}])
    assert log.list_values("search_id", "query") == [(None, "null")]


def test_numeric_ids_are_equal_in_logs_feedback_and_assignments(tmp_path):
    ids = pa.array([Decimal(101)], pa.decimal128(38, 9))
    columns = {"user_id": ids, "search_id": [5.0], "item_id": [7], "ts": [1773392400]}
    pq.write_table(pa.table(columns | {"query": ["q"]}), tmp_path / "log")
    (tmp_path / "feedback").write_text("user_id,search_id,item_id,click\n101.0,5,7.0,t\n")
    (tmp_path / "arms").write_text("User ID,arm,exposed_at\n1.01E2,0,2026-03-13\nanonymous,1,\n")
    inputs = parse_inputs([tmp_path / "log"], [tmp_path / "feedback"])
    assert inputs["log"].list_values("user_id", "search_id", "item_ids") == [("101", "5", ["7"])]
    assert inputs["feedback"].list_values("user_id", "search_id", "item_id", "feedback") == [
        ("101", "5", "7", {"click": 1})
    ]
    (assignment,) = read_assignments(tmp_path / "arms").to_pylist()
    assert (assignment["user_id"], assignment["arm"], assignment["exposed_at"].day) == (
        "101",
        "0",
        13,
    )


def test_assignment_without_an_arm_is_refused(tmp_path):
    (tmp_path / "arms").write_text("user_id,arm\n" + "u,a\n" * 500 + "v,\n")
    with pytest.raises(LogFormatError, match="no_arm 1"):
        read_assignments(tmp_path / "arms")


def read_assignments(path):
    return read_assignment_rows([str(path)], FileSettings(), "UTC", DEFAULT_ANONYMOUS_IDS, None)


def test_pinned_slot_has_a_position_and_no_scores(parse_records):
    log = parse_records([REQUEST | {"results": [{"item_id": "ad", "position": 2}, RESULT]}])
    assert log.list_values("item_ids", "positions") == [(["ad", "01"], [2, 1])]
    assert log.list_values("scores") == [{"buy": [None, 1234.25], "click": [None, 0.5]}]


def test_rollout_columns_are_stored_and_never_reject_a_row(parse_records):
    rollout = {"model": "m", "rollout": "r", "explore": "0.1", "greedy_weights": [1.0, -2.0]}
    log = parse_records([REQUEST | rollout, REQUEST | {"explore": "category page"}])
    assert log.list_values(*rollout) == [("m", "r", 0.1, [1, -2]), (None,) * 4]


@pytest.mark.parametrize(
    ("objectives", "expected"),
    [
        (["Buy", "click"], ["buy", "click"]),
        ('["buy", "click"]', ["buy", "click"]),
        ("buy;watch time", ["buy", "watch_time"]),
        ("grow sales", None),
        ({"goal": "sales"}, None),
        (["buy", "click", "price"], None),
    ],
)
def test_objectives_name_the_weights_and_never_reject_a_row(parse_records, objectives, expected):
    request = REQUEST | {"weights": [0.25, 0.75], "results": [RESULT]}
    log = parse_records([request | {"objectives": objectives}, request])
    assert log.list_values("objectives") == [expected, None]
    assert len(set(log.list_values("row_hash"))) == 1


@pytest.mark.parametrize("value", [True, "True", 12, 12.0, "1e-05", " ios ", ["a", "b"]])
def test_stored_context_equals_the_served_context(parse_records, value):
    (context,) = parse_records([REQUEST | {"context_App.Version": value}]).list_values("context")
    ((name, text),) = context.items()
    assert fold_context_name(name) == fold_context_name("App.Version")
    assert normalize_context_value(text) == normalize_context_value(value)


@pytest.mark.parametrize(
    ("hits_key", "wrap"),
    [
        ("query_response_hit_ids", lambda document: [{"index": {"_index": "ubi"}}, document]),
        ("query_response_hit_ids", lambda document: [{"_id": "1", "_source": document}]),
        ("query_response_object_ids", lambda document: [document]),
    ],
    ids=["bulk", "search response", "old field name"],
)
def test_ubi_queries_become_the_log_and_events_its_feedback(tmp_path, hits_key, wrap):
    ids = {"client_id": "c", "query_id": "s"}
    query = {"timestamp": REQUEST["ts"], "user_query": "q", "query": json.dumps({"match": "q"})}
    click = {"action_name": "click", "event_attributes": {"object": {"object_id": "b"}}}
    documents = [ids | query | {hits_key: ["a", "b"]}, ids | {"timestamp": 1773392405000} | click]
    (tmp_path / "ubi").write_text(format_json_lines(line for d in documents for line in wrap(d)))
    log, feedback = parse_inputs([tmp_path], format="ubi").values()
    assert log.list_values("query", "item_ids", "positions") == [("q", ["a", "b"], [1, 2])]
    assert feedback.list_values("search_id", "item_id", "feedback") == [("s", "b", {"click": 1})]
    assert (log.statistics.row_count, feedback.statistics.row_count) == (1, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("t", 1), ("f", 0), ("TRUE", 1), (" no ", 0), ("1.5E3", 1500), ("+2", 2)],
        *[("\N{MINUS SIGN}0.25", -0.25), ("１２", 12), ("1 234,5", 1234.5), ("NULL", None)],
    ],
)
def test_number_spelling_is_read(parse_content, text, expected):
    log = parse_content(f"user_id\tts\tquery\tpropensity\nu\t1773392400\tq\t{text}\n")
    assert log.list_values("propensity") == [expected]


def test_row_with_many_context_keys_does_not_displace_the_common_ones(parse_content):
    outlier = REQUEST | {f"context_{index}": 1 for index in range(1000)}
    log = parse_content(format_json_lines([outlier, *[REQUEST | {"context_os": "ios"}] * 2]))
    assert log.list_values("context")[1:] == [{"os": "ios"}] * 2


def test_required_json_key_may_first_appear_past_the_sample(parse_content):
    anonymous = {"ts": 1773392400, "query": "q" * 1000}
    records = [anonymous] * 300 + [anonymous | {"user_id": "u", "request": "s"}]
    log = parse_content(format_json_lines(records), columns={"search_id": "request"})
    assert log.list_values("user_id", "search_id") == [("u", "s")]
