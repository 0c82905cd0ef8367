"""The relatedness rule. Each test runs only on the pairs that the cheaper tests rejected."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark import SparkFiles

from etl.labels.relatedness.lexical import (
    compute_overlap,
    compute_subsequence_similarity,
    is_acronym,
    is_respelling,
)
from etl.labels.relatedness.settings import RelatednessSettings
from etl.labels.relatedness.vectors import load_vectors
from etl.labels.relatedness.words import extract_content_words

CHUNK_BYTES = 1 << 20  # bounds the working memory, however long the queries are

# Unrelated Chinese queries of one domain have much closer vectors than unrelated English ones,
# and a shared character says more. Two CJK queries therefore need a cosine of
# min_cosine + min(_CJK_MAX_MARGIN, _CJK_MARGIN - _CJK_SIMILARITY_WEIGHT * subsequence similarity).
_CJK_CHARACTER = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]"
_CJK_MARGIN, _CJK_MAX_MARGIN, _CJK_SIMILARITY_WEIGHT = 0.55, 0.3, 2.0

type PairTest = Callable[[pa.ListArray, pa.ListArray], NDArray[np.bool_]]


@dataclass(frozen=True)
class Relatedness:
    settings: RelatednessSettings
    fingerprint: str = ""  # of the model behind the vectors; empty if none is used
    vectors_file: str | None = None  # the name under which Spark ships them to executors

    def mark_related(self, first: pa.Array, second: pa.Array) -> NDArray[np.bool_]:
        """Return bool [pairs]: whether each pair of normalised queries is related."""
        is_related = np.ones(len(first), dtype=bool)
        if self.settings.related == "always" or not len(first):
            return is_related
        sizes = pc.add(pc.binary_length(first), pc.binary_length(second)).to_numpy()
        starts = np.flatnonzero(np.diff(np.cumsum(sizes + 1) // CHUNK_BYTES, prepend=-1))
        for start, end in zip(starts, [*starts[1:], len(first)], strict=True):
            is_related[start:end] = self._run_tests(first[start:end], second[start:end])
        return is_related

    def _run_tests(self, first: pa.Array, second: pa.Array) -> NDArray[np.bool_]:
        first_words, second_words = extract_content_words(first), extract_content_words(second)
        lexical_tests: list[PairTest] = [self._has_overlap, is_respelling, is_acronym]
        is_related = np.zeros(len(first), dtype=bool)
        for test in lexical_tests:
            if len(indices := np.flatnonzero(~is_related)):
                is_related[indices] = test(first_words.take(indices), second_words.take(indices))
        if self.vectors_file and len(indices := np.flatnonzero(~is_related)):
            vectors = load_vectors(SparkFiles.get(self.vectors_file))
            cosines = vectors.compute_cosines(first_words.take(indices), second_words.take(indices))
            margins = _compute_cosine_margins(first.take(indices), second.take(indices))
            is_related[indices] = cosines >= self.settings.min_cosine + margins
        return is_related

    def _has_overlap(self, first: pa.ListArray, second: pa.ListArray) -> NDArray[np.bool_]:
        return compute_overlap(first, second) >= self.settings.min_overlap


def _compute_cosine_margins(first: pa.Array, second: pa.Array) -> NDArray[np.float64]:
    """Return what each pair adds to `min_cosine`: 0 unless both queries have a CJK character."""
    is_cjk = pc.and_(*(pc.match_substring_regex(side, _CJK_CHARACTER) for side in (first, second)))
    similarity = compute_subsequence_similarity(first.filter(is_cjk), second.filter(is_cjk))
    margins = np.zeros(len(first))
    margins[np.asarray(is_cjk)] = np.minimum(
        _CJK_MAX_MARGIN, _CJK_MARGIN - _CJK_SIMILARITY_WEIGHT * similarity
    )
    return margins
