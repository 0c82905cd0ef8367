"""The keystroke and repeat rules, which reduce requests to searches.

Each function takes n requests ordered by user, time and text: integer `users` [n], `times_us` [n]
and normalised `texts` [n].
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.days import SECOND_US


def mark_keystrokes(
    users: np.ndarray, times_us: np.ndarray, texts: pa.Array, keystroke_s: float
) -> np.ndarray:
    """Return bool [n]: whether a request is a keystroke of search-as-you-type.

    It is one if the next request extends its text within `keystroke_s`, or if any other text
    follows after more than 0 and less than `keystroke_s`, as input methods and backspace cause.
    """
    limit_us = round(keystroke_s * SECOND_US)
    is_keystroke = np.zeros(len(users), dtype=bool)
    # The pause after each request, capped just above the limit, also between two users.
    pauses_us = np.where(np.diff(users) == 0, np.diff(times_us), limit_us + 1).clip(
        max=limit_us + 1
    )
    quick = np.flatnonzero(pauses_us <= limit_us)
    if not len(quick):
        return is_keystroke
    is_keystroke[quick] = _is_proper_prefix(texts.take(quick), texts.take(quick + 1))

    clock_us = np.append(0, np.cumsum(pauses_us))
    start = np.searchsorted(clock_us, clock_us[quick], side="right")
    stop = np.searchsorted(clock_us, clock_us[quick] + limit_us)
    has_later = start < stop
    followed, start, stop = quick[has_later], start[has_later], stop[has_later]
    text_changes = np.zeros(len(users), dtype=bool)
    text_changes[quick + 1] = ~compare_texts(texts, quick, quick + 1)
    text_runs = np.cumsum(text_changes)
    has_several_texts = text_runs[start] != text_runs[stop - 1]
    is_keystroke[followed] |= has_several_texts | ~compare_texts(texts, followed, start)
    return is_keystroke


def mark_repeats(
    users: np.ndarray, times_us: np.ndarray, last_us: np.ndarray, texts: pa.Array, repeat_s: float
) -> np.ndarray:
    """Return bool [n]: whether a request has the previous one's text, within `repeat_s` of it.

    `last_us` [n] is `times_us`, except for a stored search, for which it is its last repeat's time.
    """
    is_repeat = np.zeros(len(users), dtype=bool)
    is_soon = times_us[1:] - last_us[:-1] <= round(repeat_s * SECOND_US)
    previous = np.flatnonzero(is_soon & (np.diff(users) == 0))
    is_repeat[previous + 1] = compare_texts(texts, previous, previous + 1)
    return is_repeat


def compare_texts(texts: pa.Array, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return bool [k]: whether the texts at the indices `left` [k] and `right` [k] are equal."""
    return pc.equal(texts.take(left), texts.take(right)).to_numpy(zero_copy_only=False)


def _is_proper_prefix(prefixes: pa.Array, texts: pa.Array) -> np.ndarray:
    # The texts that extend t are those that sort between t and t + 0xFF, a byte UTF-8 never uses.
    prefixes, texts = prefixes.cast(pa.binary()), texts.cast(pa.binary())
    upper_bounds = pc.binary_join_element_wise(prefixes, b"\xff", b"")
    is_between = pc.and_(pc.less(prefixes, texts), pc.less(texts, upper_bounds))
    return is_between.to_numpy(zero_copy_only=False)
