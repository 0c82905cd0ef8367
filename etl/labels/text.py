"""`safro.text.normalize` for a whole column at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from safro.text import fold_text

# The characters that Python's `str.split` treats as white space, as an RE2 class.
WHITE_SPACE = r"[\t-\r\x1c-\x20\x85\p{Z}]"
_NEEDS_FULL_NORMALIZATION = r"[^ -~]|^ | $|  "


def normalize_queries(queries: pa.Array) -> pa.Array:
    """Return each query normalised. Printable, single-spaced ASCII is only lower-cased."""
    is_complex = pc.match_substring_regex(queries, _NEEDS_FULL_NORMALIZATION)
    lowered = pc.ascii_lower(queries)
    if not is_complex.true_count:
        return lowered
    return pc.replace_with_mask(lowered, is_complex, _normalize_fully(queries.filter(is_complex)))


def _normalize_fully(queries: pa.Array) -> pa.Array:
    # Arrow's Unicode tables differ from Python's, so Python folds all the rows as one string.
    one_line_each = pc.replace_substring(queries, "\n", " ")
    all_queries = pa.ListArray.from_arrays(np.array([0, len(queries)], np.int32), one_line_each)
    folded = fold_text(pc.binary_join(all_queries, "\n")[0].as_py())
    lines = pc.split_pattern(pa.array([folded]), "\n").flatten()
    return pc.utf8_trim(pc.replace_substring_regex(lines, WHITE_SPACE + "+", " "), " ")
