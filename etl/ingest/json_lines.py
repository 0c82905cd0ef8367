"""Decoding JSON Lines, including objects with no line break between them."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from etl.ingest.text import OBJECT_BOUNDARY

# The most `context_` or `score_` keys that one batch may use. The most frequent are kept.
MAX_JSON_KEYS = 256

_DECODER = msgspec.json.Decoder()


@dataclass
class DecodedLines:
    """The objects of a block, and the text that is not a JSON object."""

    objects: list[dict[str, Any]] = field(default_factory=list)
    malformed_lines: list[str] = field(default_factory=list)
    syntax_error: str | None = None  # of the first malformed line; it quotes no content


def decode_json(text: str | bytes) -> Any:
    """Return the decoded value. NaN, Infinity and raw control characters are accepted.

    Raises:
        ValueError: `text` is not JSON.
    """
    try:
        return _DECODER.decode(text)
    except msgspec.DecodeError, RecursionError, UnicodeError:
        pass
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("Nesting is too deep") from None


def decode_block(block: bytes) -> DecodedLines:
    """Return every non-blank line of `block` as objects or as a malformed line."""
    try:
        values = _DECODER.decode_lines(block)
        if set(map(type, values)) <= {dict}:
            return DecodedLines(values)
    except msgspec.DecodeError, RecursionError:
        pass
    decoded = DecodedLines()
    for line in block.splitlines():
        if line.strip(b" \t\x1a"):
            _decode_line(line, decoded)
    return decoded


def _decode_line(line: bytes, decoded: DecodedLines) -> None:
    try:
        value = decode_json(line)
        values = value if type(value) is list and value else [value]
        if set(map(type, values)) != {dict}:
            raise ValueError("The line is not an object")
        decoded.objects += values
    except ValueError as error:
        parts = OBJECT_BOUNDARY.sub(b"}\n", line).split(b"\n")
        if len(parts) > 1:
            for part in parts:
                _decode_line(part, decoded)
            return
        decoded.malformed_lines.append(line.decode())
        decoded.syntax_error = decoded.syntax_error or re.sub(r": line \d+ .*", "", str(error))
