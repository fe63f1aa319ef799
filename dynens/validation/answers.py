"""Matching of a predicted label to a class, regardless of its spelling and of any decoration around it.

The decoration is removed one layer at a time, and the whole remainder must equal a class. A class is never
searched for within the text, so "A cat", "not B", "A or B" and "-1" do not match "A", "B" or "1".
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from dynens.utils.text import normalize_spelling

_DELIMITER_PAIRS: tuple[Sequence[str], ...] = (
    *("()", "[]", "{}", "“”", "‘’", "**", "__", "``", "$$", '""', "''"),
    *((r"\boxed{", "}"), (r"\text{", "}"), (r"\(", r"\)"), ("<answer>", "</answer>")),
)
_PREFIX = (
    r"(?:(?:the|my)\s+)?(?:(?:final|correct|best|predicted)\s+)?"
    r"(?:answer|label|class|category|prediction|option|choice)"
)
_SEPARATOR = r"(?:\s*[:=]|\s+is\b:?)"
# Each pattern matches one layer of decoration around the group "content".
_DECORATION_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        # The prefix may have emphasis or quotes of its own, as in "**Answer:** B".
        rf"""([*_"']*){_PREFIX}(?:\1{_SEPARATOR}|{_SEPARATOR}\1)(?P<content>.+)""",
        # Without a separator, only one character may follow, as "option pricing" is not "pricing".
        r"(?:option|choice)\s(?P<content>\W*\w\W*)",
        *(f"{re.escape(start)}(?P<content>.+){re.escape(end)}" for start, end in _DELIMITER_PAIRS),
        r"(?P<content>.+)[.!,)]",
    )
]
# A text of only these characters has no decoration: the rating "***" is not an emphasized "*".
_DECORATION_CHARACTERS = "*_`$\"'.!,:) "
MAX_DECORATION_DEPTH = 16
MAX_CACHED_MATCHERS = 8


def iter_undecorated(text: str) -> Iterator[str]:
    """Yield `text`, and then what remains after each layer of decoration is removed.

    >>> list(iter_undecorated("Answer: (B)."))
    ['Answer: (B).', '(B).', '(B)', 'B']
    """
    for _ in range(MAX_DECORATION_DEPTH):
        text = text.strip()
        yield text
        matches = (pattern.fullmatch(text) for pattern in _DECORATION_PATTERNS)
        match = next(filter(None, matches), None)
        if match is None or not text.strip(_DECORATION_CHARACTERS):
            return
        text = match["content"]


@dataclass
class ClassMatcher:
    """The class indices by three keys. A key that several classes share is left out.

    Attributes:
        index_by_label: by the class itself.
        index_by_spelling: by its normalized spelling.
        index_by_content: by that spelling without the class's own decoration, as in "a" for "(A)".
    """

    index_by_label: dict[Any, int]
    index_by_spelling: dict[str, int]
    index_by_content: dict[str, int]

    def find_index(self, label: Any) -> int | None:
        """Return the index of the class that `label` denotes, or None. The least decoration is removed.

        >>> matcher = build_class_matcher("A", "A*", "I")
        >>> [matcher.find_index(label) for label in ("**a**", "(A*)", "I think so")]
        [0, 1, None]
        """
        for candidate in iter_undecorated(label) if isinstance(label, str) else [label]:
            if candidate in self.index_by_label:
                return self.index_by_label[candidate]
            spelling = normalize_spelling(candidate)
            if spelling in self.index_by_spelling:
                return self.index_by_spelling[spelling]
        return self.index_by_content.get(spelling)


@lru_cache(maxsize=MAX_CACHED_MATCHERS, typed=True)
def build_class_matcher(*classes: Any) -> ClassMatcher:
    """Index `classes`. They are separate arguments so that the cache distinguishes 1 from True."""
    spellings = [normalize_spelling(label) for label in classes]
    contents = [normalize_spelling(list(iter_undecorated(str(label)))[-1]) for label in classes]
    return ClassMatcher(*map(_index_unique_keys, (classes, spellings, contents)))


def _index_unique_keys[Key](keys: Sequence[Key]) -> dict[Key, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}
