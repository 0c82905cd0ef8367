"""Translating Spark (Java) datetime patterns into RE2 regular expressions."""

import re
from functools import cache

EPOCH_UNITS = {"epoch_s": 0, "epoch_ms": 3, "epoch_us": 6, "epoch_ns": 9}  # digits past seconds

_TOKEN = re.compile(r"'(?:[^']|'')*'|([A-Za-z])\1*|.", re.DOTALL)
_TWO_DIGIT_FIELDS = {
    "M": "month",
    "L": "month",
    "d": "day",
    "H": "hour",
    "k": "hour24",
    "h": "hour12",
    "K": "hour12",
    "m": "minute",
    "s": "second",
}
_NUMERIC_LETTERS = {*_TWO_DIGIT_FIELDS, *"yuDS"}
_FIELD_LETTERS = ("yu", "MLD", "dD", "HkhK", "m", "s")  # from the year to the second
# These match a pattern that has one letter per field. Group 2 is a letter in the wrong case.
_CASE_MISTAKES = (
    r"()(Y)",
    r"((?:^|[^HhKk ]) *)(m)",  # minutes follow an hour
    r"([HhKk] ?)(M)(?! *[dD])",
    r"(m ?)(S)",  # a fraction follows seconds
    r"(s ?)(s)",
    r"^(?=.*M)([^d]*)(D)(?!.*d)",  # a day of the year has no month
    r"^(?=.*a)([^h]*)(H)(?!.*h)",  # `a` goes with a 12-hour clock
    r"^([^a]*)(h)(?=[^a]*$)",
)


@cache
def translate_pattern(pattern: str) -> str:
    """Return a regular expression with one group, named `<field>_<index>`, per pattern field.

    Raises:
        ValueError: `pattern` is not a datetime pattern.
    """
    tokens = [match[0] for match in _TOKEN.finditer(pattern)]
    if (corrected := _correct_letter_case(tokens)) != pattern:
        raise ValueError(f'a letter has the wrong case, so you may mean "{corrected}"')
    is_numeric = [token[0] in _NUMERIC_LETTERS for token in tokens]
    parts, depth = [], 0
    for index, token in enumerate(tokens):
        depth += (token == "[") - (token == "]")
        if token in ("%", "'", "{", "}", "#") or depth < 0:
            raise ValueError(f"unexpected {token}")
        if token in ("[", "]"):
            parts.append("(?:" if token == "[" else ")?")
        elif token == "'Z'":
            parts.append(f"(?P<zone_{index}>Z)")
        elif token.startswith("'"):
            parts.append(_escape_literal(token[1:-1].replace("''", "'") or "'"))
        elif token.isascii() and token.isalpha():
            is_packed = sum(is_numeric[max(index - 1, 0) : index + 2]) > 1
            name, expression = _translate_field(token, is_packed)
            parts.append(f"(?P<{name}_{index}>{expression})")
        else:
            parts.append(_escape_literal(token))
    letters = {token[0] for token in tokens}
    has_fields = [not letters.isdisjoint(field) for field in _FIELD_LETTERS]
    if not has_fields[2] or has_fields != sorted(has_fields, reverse=True):
        raise ValueError("the year, month, day, hour or minute is missing")
    return f"(?i)^{''.join(parts)}{')?' * depth}$"


def _correct_letter_case(tokens: list[str]) -> str:
    """Return the pattern with the case of each letter that its context requires."""
    fields = "".join(
        token[0] if token[0].isascii() and token.isalpha() else " " for token in tokens
    )
    for mistake in _CASE_MISTAKES:
        fields = re.sub(mistake, lambda match: match[1] + match[2].swapcase(), fields)
    return "".join(
        token if letter in (" ", token[0]) else token.swapcase()
        for letter, token in zip(fields, tokens, strict=True)
    )


def _translate_field(token: str, is_packed: bool) -> tuple[str, str]:
    """A field that touches another numeric field (`is_packed`) has a fixed width."""
    letter, width = token[0], len(token)
    if letter in "ML" and width in (3, 4):
        return "monthname", "[a-z]{3,9}"
    if letter in _TWO_DIGIT_FIELDS and width <= 2:
        return _TWO_DIGIT_FIELDS[letter], r"\d\d" if is_packed and width == 2 else r"\d\d?"
    if letter in "yu":
        return ("year2", r"\d\d") if width == 2 else ("year", r"\d{4}")
    if letter in "XxZzOV":
        return "zone", r"[a-z+-][\w/+:-]*"
    other_fields = {
        "D": ("dayofyear", r"\d{3}" if is_packed else r"\d{1,3}"),
        "S": ("fraction", r"\d{1,9}"),
        "a": ("meridiem", "[ap]m"),
        "E": ("weekday", "[a-z]{3,9}"),
    }
    if letter not in other_fields:
        raise ValueError(f"unsupported field {token}")
    return other_fields[letter]


def _escape_literal(literal: str) -> str:
    # Recent JDKs and browsers write a narrow no-break space before AM and PM.
    return "".join(r"[ \x{a0}\x{202f}]+" if c == " " else rf"\x{{{ord(c):x}}}" for c in literal)
