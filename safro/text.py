"""The one normalisation of query text, for labels, training and serving."""

import unicodedata


def fold_text(text: str) -> str:
    """Return `text` in NFKC form and lower case."""
    return unicodedata.normalize("NFKC", text).lower()


FIRST_IDEOGRAPH = 0x2E80  # From here on (Chinese, Japanese, Korean) two characters make a word.


def normalize_query(query: str) -> str:
    """Return `query` folded and trimmed, with each run of white space as one space."""
    return " ".join(fold_text(query).split())
