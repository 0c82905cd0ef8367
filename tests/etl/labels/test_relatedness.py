import os
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from etl.labels.relatedness import cache, prepare_relatedness, rule
from etl.labels.relatedness.lexical import compute_overlap
from etl.labels.relatedness.settings import RelatednessSettings
from etl.labels.relatedness.vectors import load_vectors
from etl.labels.relatedness.words import extract_content_words
from safro.text import normalize_query

LEXICALLY_RELATED = [
    ("red shoes", "red shoes sale"),
    ("ebya", "ebay"),
    ("my space", "www.myspace.com"),
    ("dmv", "department of motor vehicles"),
    ("the who", "the who?"),
    ("红烧肉做法", "红烧肉详细步骤"),
    ("猫", "猫粮"),
]
SEMANTICALLY_RELATED = [
    ("cheap flights", "low cost airline"),
    ("car repair", "auto mechanic"),
    ("cheap flights", "便宜机票"),
    ("你有什么心愿", "你有啥愿望"),
]
UNRELATED = [
    ("weather", "cheap flights"),
    ("www.garden.com", "www.chess.com"),
    ("how to boil an egg", "how to change a tyre"),
    ("红烧肉怎么做", "北京天气怎么样"),
    ("定个闹钟", "打电话给妈妈"),
    ("???", "!!"),
]
QUERIES = st.one_of(st.text("abe .红烧的", min_size=1), st.text(min_size=1)).map(normalize_query)
PAIRS = st.lists(st.tuples(QUERIES.filter(bool), QUERIES.filter(bool)), min_size=1, max_size=8)


def split_pairs(pairs):
    return [pa.array(side, pa.string()) for side in zip(*pairs, strict=True)]


def mark_pairs(relatedness, pairs):
    return relatedness.mark_related(*split_pairs(pairs)).tolist()


@pytest.fixture(scope="module")
def semantic(spark):
    return prepare_relatedness(spark, RelatednessSettings())


def test_always_rule_marks_every_pair_related():
    assert all(
        mark_pairs(prepare_relatedness(None, RelatednessSettings(related="always")), UNRELATED)
    )


def test_lexical_rule_marks_only_similar_spellings():
    lexical = prepare_relatedness(None, RelatednessSettings(related="lexical"))
    assert all(mark_pairs(lexical, LEXICALLY_RELATED))
    assert not any(mark_pairs(lexical, SEMANTICALLY_RELATED + UNRELATED))


def test_semantic_rule_marks_similar_spellings_and_meanings(semantic):
    assert all(mark_pairs(semantic, LEXICALLY_RELATED + SEMANTICALLY_RELATED))
    assert not any(mark_pairs(semantic, UNRELATED))
    assert semantic.mark_related(pa.array([], pa.string()), pa.array([], pa.string())).shape == (0,)


def test_executors_get_the_vectors_from_spark(spark, semantic):
    def mark_batches(batches):
        for batch in batches:
            yield pa.record_batch({"related": semantic.mark_related(batch["a"], batch["b"])})

    pairs = spark.createDataFrame([SEMANTICALLY_RELATED[0], UNRELATED[0]], "a string, b string")
    assert [row.related for row in pairs.mapInArrow(mark_batches, "related boolean").collect()] == [
        1,
        0,
    ]
    shipped = pickle.dumps(semantic)
    assert len(shipped) < 1000
    assert os.path.expanduser("~").encode() not in shipped


@given(PAIRS)
def test_overlap_equals_a_plain_count_of_shared_grams(pairs):
    def list_ngrams(words):
        text = f" {' '.join(words)} "
        inner = [i for i in range(1, len(text) - 1) if text[i] != " "]
        return {text[i - 1 : i + (1 if ord(text[i]) >= 0x2E80 else 2)] for i in inner}

    first, second = map(extract_content_words, split_pairs(pairs))
    expected = []
    for a, b in zip(
        map(list_ngrams, first.to_pylist()), map(list_ngrams, second.to_pylist()), strict=True
    ):
        fewer = max(min(len(a), len(b)), 1)
        expected.append(len(a & b) / fewer if len(a & b) > 1 or fewer <= 2 else 0)
    assert compute_overlap(first, second).tolist() == expected


@given(PAIRS)
@examples(max_examples=50)
def test_result_is_independent_of_batch_and_pair_order(semantic, pairs):
    vectors = load_vectors(str(cache.prepare_vectors(semantic.settings.model)[0]))

    def compute_cosines(some):
        return vectors.compute_cosines(*map(extract_content_words, split_pairs(some)))

    assert np.array_equal(
        compute_cosines(pairs), np.concatenate([compute_cosines([pair]) for pair in pairs])
    )
    assert mark_pairs(semantic, pairs) == [mark_pairs(semantic, [pair[::-1]])[0] for pair in pairs]


def test_long_queries_are_processed_in_chunks(semantic, monkeypatch):
    monkeypatch.setattr(rule, "CHUNK_BYTES", 64)
    pairs = [*UNRELATED, ("red shoes " * 200, "red shoes sale"), *SEMANTICALLY_RELATED]
    assert mark_pairs(semantic, pairs) == [False] * len(UNRELATED) + [True] * 5
