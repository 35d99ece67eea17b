"""The base of every model's configuration and of training recipes."""

import dataclasses
import math
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

_TYPE_NAMES = {int: "a whole number", float: "a finite number", bool: "true or false"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A frozen dataclass whose fields are checked against their annotations.

    Values come from command lines and JSON files, where a wrong type such as the text "false" would
    otherwise pass unnoticed. A field is an int, a float, a bool, a Literal or a tuple of those. A tuple
    of any length holds at least one. `| None` makes a field optional.
    """

    def __post_init__(self) -> None:
        for name, annotation in get_type_hints(type(self)).items():
            value = getattr(self, name)
            self.require(name, _conforms(value, annotation), _describe(annotation))
            if isinstance(value, list):  # JSON has no tuples.
                object.__setattr__(self, name, tuple(value))

    def require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} is {getattr(self, name)!r}; expected {expected}")

    def require_at_least(self, minimum: int, *names: str) -> None:
        for name in names:
            self.require(name, getattr(self, name) >= minimum, f"at least {minimum}")


def _conforms(value: object, annotation: Any) -> bool:
    options = get_args(annotation)
    if get_origin(annotation) is Literal:
        return value in options
    if get_origin(annotation) is UnionType:
        return value is None or _conforms(value, options[0])
    if get_origin(annotation) is tuple:
        if options[-1] is ... and isinstance(value, list | tuple):
            options = options[:1] * max(len(value), 1)
        return (
            isinstance(value, list | tuple)
            and len(value) == len(options)
            and all(map(_conforms, value, options))
        )
    if isinstance(value, bool):
        return annotation is bool
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, annotation)


def _describe(annotation: Any) -> str:
    options = get_args(annotation)
    if get_origin(annotation) is Literal:
        return f"one of {', '.join(map(repr, options))}"
    if get_origin(annotation) is UnionType:
        return f"{_describe(options[0])} or None"
    if get_origin(annotation) is tuple:
        return f"[{', '.join(map(_describe, options))}]"
    return "..." if annotation is ... else _TYPE_NAMES[annotation]
