"""Escaping, formatting and normalization of user-supplied text."""

import re
import unicodedata
from collections.abc import Sequence

# Control characters, line separators, bidirectional formatting characters and surrogates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An integer with optional leading zeros and zero decimals. The groups are its sign and its digits.
ZERO_PADDED_INTEGER = re.compile(r"^(-?)0*(\d+)(?:\.0+)?$")
MAX_EXCEPTION_MESSAGE_LENGTH = 400


def escape_control_characters(text: object) -> str:
    r"""Replace control characters with their escape sequences, so that a terminal does not interpret them.

    >>> print(escape_control_characters("雪\x1b[2J\n"))
    雪\x1b[2J\n
    """
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_multiline_text(text: str) -> str:
    """Escape all control characters except newlines."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def format_names(names: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` names and count the rest. `repr` quotes them and escapes control characters."""
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + suffix


def format_exception(error: BaseException) -> str:
    """Format an exception's type and truncated message on one line."""
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message[:MAX_EXCEPTION_MESSAGE_LENGTH].rstrip('.')}"


def normalize_spelling(value: object) -> str:
    """Normalize what a spreadsheet may change in a category: Unicode form, case, whitespace, zero padding.

    >>> normalize_spelling(" New  York."), normalize_spelling("007.0")
    ('new york', '7')
    """
    words = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".").split()
    return ZERO_PADDED_INTEGER.sub(r"\1\2", " ".join(words))
