"""Dividing a series' rows, in time order, among training, validation and test."""

import math
from fractions import Fraction
from typing import NamedTuple


class Split(NamedTuple):
    """The rows that each part's targets lie in."""

    training: range
    validation: range
    test: range


def split_rows(text: str, rows: int, lookback: int, horizon: int) -> Split:
    """Split `rows` rows as `text` says, and check that each part has room for a window."""
    training_end, validation_end, test_end = _boundaries(text, rows)
    if test_end > rows:
        raise ValueError(f"split ends at row {test_end}, but the table has {rows} rows")
    split = Split(range(training_end), range(training_end, validation_end), range(validation_end, test_end))
    for name, span, needed in zip(Split._fields, split, (lookback + horizon, horizon, horizon), strict=True):
        if len(span) < needed:
            raise ValueError(
                f"split {text} of {rows} rows leaves {len(span)} for {name}, which needs {needed} at "
                f"look-back {lookback} and horizon {horizon}; change --split, --lookback or --horizon"
            )
    return split


def _boundaries(text: str, rows: int) -> tuple[int, int, int]:
    malformed = ValueError(
        f"split is {text!r}; expected three fractions that sum to 1, such as 0.7,0.1,0.2, "
        "or three rising row boundaries, such as 8640,11520,14400"
    )
    try:
        # Exact arithmetic: in floating point, 0.7 of 90 rows rounds down to 62.
        first, second, third = parts = [Fraction(part) for part in text.split(",")]
    except (ValueError, ZeroDivisionError) as error:
        raise malformed from error
    if min(parts) > 0 and sum(parts) == 1:
        # The benchmark protocol rounds training and test down, and gives validation the rest.
        return math.floor(first * rows), rows - math.floor(third * rows), rows
    if 0 < first < second < third and all(part.denominator == 1 for part in parts):
        return int(first), int(second), int(third)
    raise malformed
