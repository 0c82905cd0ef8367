"""Splitting queries into content words."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

ADDRESS_PARTS = "http https www ww wwww com net org gov edu co html htm php asp"
FUNCTION_WORDS = (
    "a an the and or not of in on at to for from by with about is are was do does can "
    "how what where when who why which i my me you your it s"
)
STOP_WORDS = pa.array(f"{ADDRESS_PARTS} {FUNCTION_WORDS}".split())
# Chinese has no spaces, so its pronouns, particles and question words are cut out of the text.
CHINESE_FUNCTION_WORDS = "为什么|什么|怎么样|怎么|如何|可以|一下|一个|[的了吗呢呀啊吧啦哦嘛你我是]"
SEPARATORS = rf"[^\pL\pM\pN ]+|{CHINESE_FUNCTION_WORDS}"


def extract_content_words(queries: pa.Array) -> pa.ListArray:
    """Return each query's words. Stop words are dropped, unless the query has no others."""
    spaced = pc.replace_substring_regex(queries.cast(pa.string()), SEPARATORS, " ")
    split = pc.ascii_split_whitespace(spaced)
    words, query_indices = split.flatten(), pc.list_parent_indices(split).to_numpy()
    is_word = pc.binary_length(words).to_numpy() > 0
    is_content = is_word & ~pc.is_in(words, STOP_WORDS).to_numpy(zero_copy_only=False)
    has_content = np.bincount(query_indices[is_content], minlength=len(queries)) > 0
    keep = np.where(has_content[query_indices], is_content, is_word)
    offsets = np.searchsorted(query_indices[keep], np.arange(len(queries) + 1))
    return pa.ListArray.from_arrays(offsets.astype(np.int32), words.filter(keep))
