"""Decoding JSON Lines, including objects with no line break between them."""

import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from types import GenericAlias
from typing import Any

import msgspec

from etl.ingest.text import OBJECT_BOUNDARY

# The most `context_` or `score_` keys that one batch may use. The most frequent are kept.
MAX_JSON_KEYS = 256

_SAMPLE_BYTES = 64 << 10
_DECODER = msgspec.json.Decoder()


@dataclass
class DecodedLines:
    """The objects of a block, and the text that is not a JSON object."""

    objects: list[Any] = field(default_factory=list)  # dicts, or structs of one type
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


def decode_block(block: bytes, results_key: str | None = None) -> DecodedLines:
    """Return every non-blank line of `block` as objects or as a malformed line.

    If the first lines have an array of objects under `results_key`, and no later line has other
    keys, the objects are structs, which take about a third less time than dicts.
    """
    if results_key and (structs := _decode_structs(block, results_key)):
        return DecodedLines(structs)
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


def _decode_structs(block: bytes, results_key: str) -> list[msgspec.Struct] | None:
    """Return None unless every line fits the keys of the first lines."""
    try:
        sample = _DECODER.decode_lines(block[: block.find(b"\n", _SAMPLE_BYTES) + 1])
        objects = msgspec.convert(sample, list[dict[str, Any]])
        results = [item.get(results_key) or [] for item in objects]
        elements = chain.from_iterable(msgspec.convert(results, list[list[dict[str, Any]]]))
        keys, element_keys = (
            tuple(dict.fromkeys(chain.from_iterable(items))) for items in (objects, elements)
        )
        if not element_keys or len(keys) + len(element_keys) > MAX_JSON_KEYS:
            return None
        return _create_struct_decoder(keys, results_key, element_keys).decode_lines(block)
    except ValueError, msgspec.DecodeError, RecursionError:  # ValueError: a key needs escaping
        return None


@lru_cache(maxsize=16)
def _create_struct_decoder(
    keys: tuple[str, ...], results_key: str, element_keys: tuple[str, ...]
) -> msgspec.json.Decoder:
    def define_struct(types: dict[str, Any]) -> Any:
        fields = [
            (f"field_{index}", dtype, msgspec.field(default=None, name=key))
            for index, (key, dtype) in enumerate(types.items())
        ]
        return msgspec.defstruct("JsonObject", fields, forbid_unknown_fields=True, gc=False)

    results_type: Any = GenericAlias(list, define_struct(dict.fromkeys(element_keys, Any)))
    types = dict.fromkeys(keys, Any) | {results_key: results_type | None}
    return msgspec.json.Decoder(define_struct(types))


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
