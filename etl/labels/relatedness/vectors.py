"""Semantic similarity. A query's vector is the sum of its tokens' static vectors."""

from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array
from tokenizers import Tokenizer

_WORD_CACHE_SIZE = 1 << 18


class TokenVectors:
    def __init__(self, tokenizer: Tokenizer, table: NDArray[np.int8]) -> None:
        self._tokenizer = tokenizer
        self._table = table  # [tokens, dimensions]
        # Splitting a word into tokens is most of the cost, and most words repeat.
        self._tokenize_cached = lru_cache(_WORD_CACHE_SIZE)(self._tokenize_word)

    def compute_cosines(self, first: pa.ListArray, second: pa.ListArray) -> NDArray[np.float64]:
        """Return [pairs]. All sums are of integers and exact, so the batch does not affect them."""
        vectors = self.embed_queries(pa.concat_arrays([first, second]))
        left, right = vectors[: len(first)], vectors[len(first) :]
        dot, left_square, right_square = (
            np.einsum("ij,ij->i", a, b, dtype=np.float64)
            for a, b in ((left, right), (left, left), (right, right))
        )
        return dot / np.sqrt(np.maximum(left_square * right_square, 1.0))

    def embed_queries(self, queries: pa.ListArray) -> NDArray[np.float32]:
        """Return [queries, dimensions], from each query's list of words."""
        words = queries.values.dictionary_encode()
        tokens = pa.array(
            map(self._tokenize_cached, words.dictionary.to_pylist()), pa.list_(pa.int32())
        )
        used = tokens.values.dictionary_encode()
        token_vectors = self._table[used.dictionary.to_numpy()].astype(np.float32)
        word_vectors = _sum_rows(token_vectors, used.indices.to_numpy(), tokens.offsets.to_numpy())
        return _sum_rows(word_vectors, words.indices.to_numpy(), queries.offsets.to_numpy())

    def _tokenize_word(self, word: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(word, add_special_tokens=False).ids)


def _sum_rows(
    vectors: NDArray[np.float32], rows: NDArray[np.integer], starts: NDArray[np.integer]
) -> NDArray[np.float32]:
    """Return, for each run of `rows` between two `starts`, the sum of those rows of `vectors`."""
    ones = np.ones(len(rows), dtype=np.float32)
    return csr_array((ones, rows, starts), shape=(len(starts) - 1, len(vectors))) @ vectors


@cache
def load_vectors(path: str) -> TokenVectors:
    with np.load(path) as stored:
        return TokenVectors(Tokenizer.from_buffer(stored["tokenizer"].tobytes()), stored["table"])
