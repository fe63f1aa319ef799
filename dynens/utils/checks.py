"""Parameter validators. A method attaches them to its fields by annotation, as in `k: PositiveInt = 7`."""

from collections.abc import Callable, Iterable
from math import inf
from numbers import Integral, Real
from typing import Annotated, Any


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is invalid. Choose from {', '.join(map(str, choices))}.")


def check_positive_int(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}.")


def check_proportion(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}.")


def check_positive_float(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < inf:
        raise ValueError(f"{name} must be a positive finite number, got {value!r}.")


def make_choice_validator(*choices: object) -> Callable[[str, object], None]:
    """Return a validator that accepts only `choices`."""
    return lambda name, value: check_choice(name, value, choices)


PositiveInt = Annotated[int, check_positive_int]
Proportion = Annotated[float, check_proportion]
PositiveFloat = Annotated[float, check_positive_float]
Flag = Annotated[bool, make_choice_validator(True, False)]
VotingMode = Annotated[str, make_choice_validator("hard", "soft")]


def as_list(value: Any) -> list[Any]:
    """Convert an iterable to a list, wrap a string or a scalar in one, and return [] for None."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
