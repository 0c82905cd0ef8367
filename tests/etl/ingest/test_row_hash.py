import pyarrow as pa

from etl.ingest.row_hash import compute_row_hash
from etl.jobs.format_1_rows import normalize_stored_rows
from etl.schemas import EVENTS
from safro.identity import DEFAULT_ANONYMOUS_IDS
from tests.support.ingest import format_json_lines

VARIANTS = [
    {},
    {"user_id": "a"},
    {"query": "a"},
    {"user_id": "a", "query": "b"},
    {"user_id": "b", "query": "a"},
    {"user_id": "ab", "query": ""},
    *({"item_ids": ids} for ids in (["a", "b"], ["b", "a"], ["ab"], ["a", None], ["a", ""])),
    *({"positions": positions} for positions in ([1, None], [None, 1], [1], [1, 0], [0])),
    *({"weights": weights} for weights in ([1.0, 2.0], [2.0, 1.0], [0.0], [0.0, 0.0])),
    *({"scores": scores} for scores in ({"a": [1], "b": [2]}, {"a": [2], "b": [1]}, {"a": [1]})),
    {"feedback": {"a": [1]}},
    *({"context": context} for context in ({"a": "b"}, {"b": "a"}, {"a": "a"}, {"b": "b"})),
    {"propensity": 0.0},
]


def hash_records(records):
    return compute_row_hash(EVENTS, pa.Table.from_pylist(records, EVENTS.arrow_schema)).to_pylist()


def test_different_rows_have_different_hashes():
    assert len(set(hash_records(VARIANTS))) == len(VARIANTS)


def test_hash_depends_only_on_the_row():
    assert hash_records(VARIANTS) == [hash_records([record])[0] for record in VARIANTS]
    rows = pa.Table.from_pylist(VARIANTS, EVENTS.arrow_schema)
    chunked = pa.concat_tables([rows[:7], rows[7:]])[3:]
    assert compute_row_hash(EVENTS, chunked).to_pylist() == hash_records(VARIANTS)[3:]


def test_hash_of_a_stored_row_never_changes():
    record = {key: value for variant in VARIANTS for key, value in variant.items()}
    assert hash_records([record]) == [-5485089426513981828]


def test_restated_format_1_row_equals_the_same_input_parsed_again(parse_content):
    results = [{"item_id": "7.0", "score_a": float("nan"), "score_b": 1}]
    record = {"user_id": "101.0", "ts": 1773392400, "query": "q", "search_id": "null"}
    record |= {"context_Os.Beta": "True", "weights": [], "results": results}
    parsed = parse_content(format_json_lines([record])).rows
    stored = parsed.to_pylist()[0] | {
        name: record[name] for name in ("user_id", "search_id", "weights")
    }
    stored |= {"context": {"Os_Beta": "True"}, "item_ids": ["7.0"], "row_hash": 1}
    stored |= {"scores": {"a": [float("nan")], "b": [1]}}
    format_1_rows = pa.Table.from_pylist([stored], EVENTS.arrow_schema).drop_columns(["model"])
    assert normalize_stored_rows(EVENTS, format_1_rows, DEFAULT_ANONYMOUS_IDS).equals(parsed)
