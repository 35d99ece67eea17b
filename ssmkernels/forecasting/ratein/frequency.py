"""The frequency rule: set the knob so that the data's season looks 24 steps long to the model."""

import re
from datetime import timedelta

import pandas as pd
from pandas.tseries import offsets
from pandas.tseries.frequencies import to_offset

_HOUR, _DAY = 3600, 86400
_DAYS_IN_MONTH = 365.25 / 12
_A_WEDNESDAY = pd.Timestamp("2001-01-10")
# pandas 3 refuses these spellings, which GluonTS and GIFT-Eval still use.
_RENAMED_UNITS = {"S": "s", "T": "min", "H": "h", "M": "ME", "Q": "QE", "A": "YE", "Y": "YE"}


def knob_for(season: float) -> float:
    """The knob w for a context whose season is `season` tokens long."""
    return min(max(24 / season, 1 / 64), 8.0)


def season_of(frequency: str | offsets.BaseOffset | timedelta, *, weekly: bool = False) -> float:
    """The steps in a season of data at a pandas frequency, such as "15min" or an index's `freq`.

    The season is an hour for data by the second, a day for data by the minute or hour, and a year beyond.
    `weekly` makes it a week for daily data, which suits transport, healthcare and sales. A step is counted
    in its largest whole unit, so "24h" is daily.
    """
    offset = _as_offset(frequency)
    if isinstance(offset, offsets.BusinessHour):
        day = pd.date_range(_A_WEDNESDAY, _A_WEDNESDAY + timedelta(days=1), freq=offset.base)
        return (day.normalize() == _A_WEDNESDAY).sum().item() / offset.n
    if isinstance(offset, offsets.BusinessDay):
        days = sum(getattr(getattr(offset, "calendar", None), "weekmask", [1] * 5))
        return float(days * (1 if weekly else 365 / 7) / offset.n)

    first = _A_WEDNESDAY + offset
    seconds = ((first + offset) - first).total_seconds()
    if seconds <= 0:
        raise ValueError(f"frequency is {frequency!r}; expected a step forward in time")
    if _follows_months(offset):
        months = round(2 * seconds / _DAY / _DAYS_IN_MONTH) / 2
        return 4.0 if months % 12 == 0 else 12 / months
    if seconds % _DAY:
        return (_HOUR if seconds % 60 else _DAY) / seconds
    days = seconds / _DAY
    return (7 if weekly and days % 7 else 365) / days


def _as_offset(frequency: str | offsets.BaseOffset | timedelta) -> offsets.BaseOffset:
    spelling = frequency
    if isinstance(frequency, str):
        spelling = re.sub(r"(?<![A-Za-z-])[STHMQAY](?![A-Za-z])", lambda m: _RENAMED_UNITS[m[0]], frequency)
    try:
        offset = to_offset(spelling)
    except (TypeError, ValueError):
        offset = None
    if offset is None or offset.n < 1:
        raise ValueError(f"frequency is {frequency!r}; expected a pandas frequency, such as '15min' or 'MS'")
    return offset


def _follows_months(offset: offsets.BaseOffset) -> bool:
    if type(offset) is offsets.DateOffset:
        return bool(offset.kwds.get("months") or offset.kwds.get("years"))
    return not isinstance(offset, offsets.Tick | offsets.Day | offsets.Week)
