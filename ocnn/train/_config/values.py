"""The kinds of value that a key may have. Pydantic converts and checks them."""

import functools
import math
import os
from collections.abc import Callable, Collection
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, TypeAdapter, ValidationError

from ocnn._support import suggest

T = TypeVar("T")


def validated(settings: dict[str, Any], schema: type[T]) -> T:
    """An instance of that dataclass, or a ValueError that names the first key at fault."""
    try:
        return _adapter(schema).validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(part for part in fault["loc"] if isinstance(part, str))
        if fault["type"] == "value_error":
            raise ValueError(f"{key} {fault['ctx']['error']}".lstrip()) from None
        raise ValueError(f"{key}: Value {fault['input']!r} is refused. {fault['msg']}.") from None


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def _rule(holds: Callable[[Any], bool], fault: Callable[[Any], str]) -> AfterValidator:
    def checked(value: T) -> T:
        if not holds(value):
            raise ValueError(fault(value))
        return value

    return AfterValidator(checked)


def choice_fault(value: object, choices: Collection[str]) -> str:
    return f"cannot be {value!r}. {suggest(value, choices)}"


def one_of(*choices: str) -> AfterValidator:
    return _rule(lambda value: value in choices, lambda value: choice_fault(value, choices))


def letters_of(letters: str) -> AfterValidator:
    return _rule(
        set(letters).issuperset, lambda word: f"takes letters of {letters!r}, not {word!r}."
    )


def _number(holds: Callable[[float], bool], words: str) -> AfterValidator:
    return _rule(holds, lambda number: f"must be {words}, not {number}.")


Positive = Annotated[T, _number(lambda x: 0 < x < math.inf, "more than 0")]
NotNegative = Annotated[T, _number(lambda x: 0 <= x < math.inf, "0 or more")]
Fraction = Annotated[float, _number(lambda x: 0 <= x < 1, "at least 0 and less than 1")]
Place = Annotated[str, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
