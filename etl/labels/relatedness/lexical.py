"""Lexical similarity of pairs of queries."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from rapidfuzz import distance, process

from safro.text import FIRST_IDEOGRAPH

SPACE = ord(" ")
GRAM_BITS = 40
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
MAX_ACRONYM_LENGTH = 6


def compute_overlap(first: pa.ListArray, second: pa.ListArray) -> NDArray[np.float64]:
    """Return [pairs]: shared distinct character n-grams, over those of the query with fewer."""
    left, right = _hash_ngrams(first), _hash_ngrams(second)
    both = np.sort(np.concatenate([left, right]), kind="stable")  # merges two sorted runs
    shared = both[1:][both[1:] == both[:-1]]
    shared_count, left_count, right_count = (
        np.bincount((keys >> GRAM_BITS).view(np.int64), minlength=len(first))
        for keys in (shared, left, right)
    )
    min_count = np.maximum(np.minimum(left_count, right_count), 1)
    # One n-gram in common is a coincidence, unless the query has hardly any others.
    return np.where((shared_count > 1) | (min_count <= 2), shared_count / min_count, 0.0)


def is_respelling(first: pa.ListArray, second: pa.ListArray) -> NDArray[np.bool_]:
    """Return bool [pairs]: whether the edit distance, spaces aside, is under half the length."""
    left, right = (pc.binary_join(words, "").to_pylist() for words in (first, second))
    changed = process.cpdist(left, right, scorer=distance.OSA.normalized_distance)
    return (changed < 0.5) & np.fromiter(map(bool, left), dtype=bool)


def compute_subsequence_similarity(first: pa.Array, second: pa.Array) -> NDArray[np.float64]:
    """Return [pairs]: the longest common subsequence's length over the texts' mean length."""
    scorer = distance.Indel.normalized_similarity
    return process.cpdist(first.to_pylist(), second.to_pylist(), scorer=scorer, dtype=np.float64)


def is_acronym(first: pa.ListArray, second: pa.ListArray) -> NDArray[np.bool_]:
    """Return bool [pairs]: whether one query starts with the initials of the other."""
    (head, initials), (other_head, other_initials) = (
        _get_head_and_initials(first),
        _get_head_and_initials(second),
    )
    return _is_prefix_of_initials(head, other_initials) | _is_prefix_of_initials(
        other_head, initials
    )


def _is_prefix_of_initials(word: NDArray[np.str_], initials: NDArray[np.str_]) -> NDArray[np.bool_]:
    return (np.strings.str_len(word) > 1) & np.strings.startswith(initials, word)


def _get_head_and_initials(words: pa.ListArray) -> tuple[NDArray[np.str_], NDArray[np.str_]]:
    """Return each query's first word and initials, truncated so that no longer word matches."""
    letters = pa.ListArray.from_arrays(words.offsets, pc.utf8_slice_codeunits(words.values, 0, 1))
    head, initials = (
        pc.binary_join(parts, "").to_numpy(zero_copy_only=False)
        for parts in (pc.list_slice(words, 0, 1), letters)
    )
    return head.astype(f"U{MAX_ACRONYM_LENGTH + 1}"), initials.astype(f"U{MAX_ACRONYM_LENGTH}")


def _hash_ngrams(words: pa.ListArray) -> NDArray[np.uint64]:
    """Return sorted, distinct keys: the query's index in the high bits, an n-gram's hash below."""
    padded = pc.binary_join_element_wise(" ", pc.binary_join(words, " "), " ", "")
    text = pc.binary_join(pa.ListArray.from_arrays([0, len(padded)], padded), "")[0].as_py()
    chars = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32).astype(np.uint64)
    row = np.repeat(np.arange(len(words), dtype=np.uint64), pc.utf8_length(padded).to_numpy())
    before, middle, after = chars[:-2], chars[1:-1], chars[2:]
    gram = before << 42 | middle << 21 | after * (middle < FIRST_IDEOGRAPH)
    keys = row[1:-1] << GRAM_BITS | (gram * HASH_MULTIPLIER) >> (64 - GRAM_BITS)
    keys = np.sort(keys[middle != SPACE])
    return keys[np.diff(keys, prepend=~keys[:1]) != 0]
