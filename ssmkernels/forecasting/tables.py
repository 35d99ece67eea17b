"""Reading a wide CSV table: one row for each date, one column for each variate."""

import csv
import gzip
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd

# Clock changes and logging slips repeat a few dates. A table of stacked series repeats half or more.
_MOST_REPEATED_DATES = 0.25


@dataclass(frozen=True)
class Table:
    """`frame` has the rows as they stand, in float64, with NaN for a blank and UTC dates as its index."""

    frame: pd.DataFrame
    blank_columns: list[str]

    def notes(self) -> list[str]:
        """What a user should know about the table, a sentence each."""
        notes = [f"Dropped the blank column {name!r}." for name in self.blank_columns]
        if blanks := int(self.frame.isna().to_numpy().sum()):
            notes.append(f"Blank cells, left out of the loss and the scores: {blanks:,}.")
        if repeats := int(self.frame.index.duplicated().sum()):
            notes.append(f"Rows that repeat a date, kept as they stand: {repeats:,}.")
        return notes


def read_table(path: Path) -> Table:
    """Read a UTF-8 CSV file, through gzip if its name ends in .gz. A ValueError says what is wrong."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        return _to_table(_read_cells(path))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text; save it as 'CSV UTF-8'. A gzip file's name must end in .gz"
        ) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _open(path: Path) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


def _read_cells(path: Path) -> pd.DataFrame:
    """The rows that are not empty, indexed by line number, under the header's names."""
    header_line, names = _check_layout(path)
    with _open(path) as file:
        cells = pd.read_csv(
            file,
            names=range(len(names)),
            usecols=range(len(names)),  # An empty row may have any number of commas.
            skiprows=header_line,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    cells.index += header_line + 1
    cells = cells.dropna(how="all")
    if cells.empty:
        raise ValueError("there are no rows under the header")
    for position, name in enumerate(names):
        if not name and cells[position].notna().any():
            raise ValueError(
                f"column {position + 1} has no name on line {header_line}, which should be the header; "
                "name the column or remove it"
            )
    named = {position: name for position, name in enumerate(names) if name}
    return cells[list(named)].rename(columns=named)


def _check_layout(path: Path) -> tuple[int, list[str]]:
    """The header's line number and names. pandas would silently pad short rows and rename repeats."""
    with _open(path) as file:
        rows = enumerate(csv.reader(file, skipinitialspace=True), start=1)
        filled = ((line, row) for line, row in rows if any(row))
        header_line, header = next(filled, (0, []))
        if not header:
            raise ValueError("the file is empty")
        if len(header) < 2:
            raise ValueError(
                f"line {header_line} is {header[0][:60]!r}; expected a header with commas between a date "
                "column and at least one column of numbers"
            )
        for line, row in filled:
            if len(row) != len(header):
                raise ValueError(
                    f"line {line} has {len(row)} cells, but the header, line {header_line}, has {len(header)}"
                )
    names = [name.strip() for name in header]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise ValueError(
                f"the header on line {header_line} has {name!r} {count} times; names must differ"
            )
    return header_line, names


def _to_table(cells: pd.DataFrame) -> Table:
    time_column = _find_time_column(cells)
    dates = _parse_dates(cells[time_column])
    numbers = pd.DataFrame({name: _parse_numbers(cells[name]) for name in cells if name != time_column})
    frame = numbers.dropna(axis="columns", how="all")
    if frame.empty:
        raise ValueError(f"there are no numbers beside the dates in {time_column!r}")
    return Table(frame.set_axis(dates), [name for name in numbers.columns if name not in frame])


def _find_time_column(cells: pd.DataFrame) -> str:
    """The column named "date", or else the first that holds text."""
    named = [name for name in cells.columns if name.lower() == "date"]
    candidates = named or list(cells.select_dtypes(exclude=["number", "bool"]).columns)
    if not candidates:
        raise ValueError(
            "there is no date column; expected one named 'date' or holding dates such as 2024-01-31"
        )
    if candidates[0][:4].isdigit():
        raise ValueError(f"the first row holds the date {candidates[0]!r}; expected a header of column names")
    return candidates[0]


def _parse_dates(column: pd.Series) -> pd.DatetimeIndex:
    # Only year-first dates: whether 01/02/2024 is in January is not for a parser to guess.
    dates = pd.to_datetime(column.astype("string").str.strip(), format="ISO8601", utc=True, errors="coerce")
    _refuse(column, dates.isna(), "a date with the year first, such as 2024-01-31 or 2024-01-31 18:00")
    _refuse(
        column, dates < dates.shift(), "no date earlier than the row above; sort the rows, one for each date"
    )
    repeated = dates.duplicated()
    if repeated.mean() > _MOST_REPEATED_DATES:
        _refuse(
            column, repeated, "one row for each date, with a column for each series, but many dates repeat"
        )
    return pd.DatetimeIndex(dates)


def _parse_numbers(column: pd.Series) -> pd.Series:
    # Through text, or True and False would pass as numbers.
    cells = column if column.dtype.kind in "iuf" else column.astype("string")
    numbers = pd.to_numeric(cells, errors="coerce").astype("float64")
    _refuse(column, column.notna() & ~np.isfinite(numbers), "a finite number such as 1234.5, or a blank")
    return numbers


def _refuse(column: pd.Series, wrong: pd.Series, expected: str) -> None:
    """Raise for the first cell of `column` that is `wrong`."""
    if wrong.any():
        line, cell = next(iter(column[wrong].items()))
        found = "blank" if pd.isna(cell) else repr(str(cell))
        raise ValueError(f"{column.name!r} on line {line} is {found}; expected {expected}")
