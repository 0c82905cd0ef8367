"""The HTTP API, on a real server."""

import os
import socket
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from safro import Ranker
from safro.http.schemas import MAX_BODY_BYTES, MAX_CANDIDATES, RankRequest
from tests.support.bundles import OBJECTIVES, create_lake, set_served
from tests.support.server import read_log, start_server, wait_until

SCORES = np.random.default_rng(0).random((12, 4)).round(1).tolist()
REQUEST = {"query": "private text", "scores": SCORES}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just(10**400),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.text(), values, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("http")
    set_served(create_lake(directory / "lake"), "first", canary="second", holdback_share=0.3)
    return directory


@pytest.fixture(scope="module")
def server(directory):
    with start_server("--lake", directory / "lake", "--decision-log", directory / "log") as server:
        yield server


def read_metric(server, name, **labels):
    families = text_string_to_metric_families(server.send_request("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_response_equals_ranker_decision(server, directory):
    ranker, models = Ranker.load(directory / "lake"), set()
    for index in range(1, 20):
        request = REQUEST | {"user_id": index, "explore": 0.5, "day": "2026-03-01"}
        request |= {"context": {"app": {"version": 2}}, "history": {"searches_7": index}}
        actual = server.send_request("/v1/rank", request).parse_json()
        expected = ranker.rank(**request)._asdict()
        for name in ("weights", "order", "propensity", "model", "rollout", "greedy_weights"):
            assert actual[name] == np.array(expected[name]).tolist()
        models.add(actual["model"])
    assert models == {"production", "first", "second"}


@pytest.mark.parametrize("unread_name", [None, "fresh", 'needs "escaping"\n'])
def test_logged_record_equals_decision_record(server, directory, unread_name):
    arguments = {"item_ids": list("abcdefghijkl"), "search_id": "s1", "shown": 3}
    request = REQUEST | {"user_id": "u1", "explore": 1}
    if unread_name:
        columns = dict(zip(OBJECTIVES, np.transpose(SCORES).tolist(), strict=True))
        request["scores"] = {unread_name: [None, float("nan"), *range(10)]} | columns
    extra = {"ts": "2026-03-01T10:00:00Z", "include_record": True}
    response = server.send_request("/v1/rank", request | arguments | extra).parse_json()
    decision = Ranker.load(directory / "lake").rank(**request, day="2026-03-01")
    expected = decision.record(ts=datetime(2026, 3, 1, 10, tzinfo=UTC), **arguments)
    assert response["record"] == expected
    wait_until(lambda: expected in read_log(directory / "log"))
    assert not any(path.stat().st_mode & 0o007 for path in (directory / "log").rglob("*.jsonl"))


@pytest.mark.parametrize(
    ("body", "expected_status"),
    [
        (b"", 400),
        (b'{"query": "private text", ', 400),
        (b'{"query": "\xff", "scores": []}', 400),
        (b'{"query": "\\ud800", "scores": []}', 400),
        (b"[" * 100_000, 400),
        (b"[]", 422),
        ({"scores": SCORES}, 422),
        (REQUEST | {"explor": 0.1}, 422),
        (REQUEST | {"explore": 2}, 422),
        (REQUEST | {"query": "private text" * 400}, 422),
        (REQUEST | {"scores": [[1, 1, 1]]}, 422),
        (REQUEST | {"scores": [[1, 1, 1, 1], [1]]}, 422),
        (REQUEST | {"scores": [[-1, 1, 1, 1]]}, 422),
        (REQUEST | {"scores": [[1, 1, 1, float("nan")]]}, 422),
        (REQUEST | {"scores": [[1, 1, 1, "1"]]}, 422),
        (REQUEST | {"scores": [[1, 1, 1, 1]] * (MAX_CANDIDATES + 1)}, 422),
        (REQUEST | {"scores": dict.fromkeys(OBJECTIVES[1:], (0.5,))}, 422),
        (REQUEST | {"scores": dict.fromkeys(OBJECTIVES, (0.5,) * (MAX_CANDIDATES + 1))}, 422),
        (b'{"query":"","scores":[],"context":' + b'{"a":' * 2000 + b"1" + b"}" * 2001, 422),
        (REQUEST | {"ts": "2026-03-01T10:00:00"}, 422),
        (REQUEST | {"item_ids": ["a"]}, 422),
        (REQUEST | {"include_record": True}, 422),
        (REQUEST | {"ts": "0001-01-01T00:00:00+05:00", "explore": 0.1}, 422),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_bad_request_gets_4xx_without_query_text(server, body, expected_status):
    result = server.send_request("/v1/rank", body)
    assert result.status == expected_status
    assert "private" not in result.parse_json()["error"]


@given(st.sampled_from(RankRequest.__struct_fields__), JSON_VALUES)
def test_no_field_value_gets_5xx(server, name, value):
    request = REQUEST | {"user_id": "u1", "explore": 0.5, name: value}
    assert server.send_request("/v1/rank", request).status in (200, 400, 422)


def test_oversized_body_gets_413(server):
    declared = server.send_request("/v1/rank", b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})
    chunked = server.send_request("/v1/rank", iter([b" " * MAX_BODY_BYTES, b" "]))
    assert (declared.status, chunked.status) == (413, 413)


def test_oversized_headers_get_400(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nX: ".ljust(65_537, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_request_from_web_page_is_refused(server):
    assert server.send_request("/v1/rank", REQUEST, {"Origin": "null"}).status == 403


def test_metrics_count_requests(server):
    counters = [
        ("safro_requests_total", {"status": "200"}),
        ("safro_requests_total", {"status": "400"}),
        ("safro_decisions_total", {"model": "first"}),
        ("safro_log_records_total", {"result": "no_user"}),
        ("safro_rank_seconds_count", {}),
    ]
    before = [read_metric(server, name, **labels) for name, labels in counters]
    for body in (REQUEST, REQUEST, b"{"):
        server.send_request("/v1/rank", body)
    after = [read_metric(server, name, **labels) for name, labels in counters]
    assert np.subtract(after, before).tolist() == [2, 1, 2, 2, 2]


def test_openapi_document_describes_responses(server):
    document = server.send_request("/openapi.json").parse_json()
    for path, body in {"/v1/rank": REQUEST, "/health": None}.items():
        (operation,) = document["paths"][path].values()
        reference = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"]
        schema = document["components"]["schemas"][reference.rpartition("/")[2]]
        assert set(server.send_request(path, body).parse_json()) == set(schema["required"])
    assert server.get_health()["objectives"] == list(OBJECTIVES)


def test_token_is_required_except_for_health(directory):
    environment = os.environ | {"SAFRO_TOKEN": "correct"}
    with start_server("--lake", directory / "lake", env=environment) as server:
        for path, body in {"/v1/rank": REQUEST, "/metrics": None, "/openapi.json": None}.items():
            statuses = [
                server.send_request(path, body, {"Authorization": value} if value else {}).status
                for value in (None, "Bearer wrong", "Basic correct", "Bearer é", "Bearer correct")
            ]
            assert statuses == [401, 401, 401, 401, 200]
        assert server.send_request("/health").status == 200


def test_port_in_use_exits_1(cli_without_spark, directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert cli_without_spark("serve", "--lake", directory / "lake", "--port", port).code == 1
