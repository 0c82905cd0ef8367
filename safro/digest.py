"""Cache keys."""

import hashlib
import json

from pydantic_core import to_jsonable_python


def digest_values(*values: object) -> str:
    """Return 32 hex digits that depend only on the JSON form of `values`, with sorted keys."""
    text = json.dumps(to_jsonable_python(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
