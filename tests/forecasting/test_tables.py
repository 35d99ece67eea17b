import gzip
import math

import pandas as pd
import pytest

from ssmkernels.forecasting.tables import read_table

CLEAN = "date,a,b °C\n2024-01-01,1.5,-2\n2024-01-02,2.5,1e3\n2024-01-03,3.5,0\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path)

    return read


@pytest.mark.parametrize(
    ("content", "name"),
    [
        pytest.param(CLEAN, "table.csv", id="plain"),
        pytest.param(gzip.compress(CLEAN.encode()), "table.csv.gz", id="gzip"),
        pytest.param("\ufeff" + CLEAN.replace("\n", "\r\n"), "table.csv", id="byte-order mark and CRLF"),
        pytest.param(CLEAN.replace(",", " , "), "table.csv", id="spaces"),
        pytest.param("\n" + CLEAN.replace("\n", "\n,,,,,\n\n"), "table.csv", id="empty rows"),
        pytest.param(CLEAN.replace("\n", ",\n"), "table.csv", id="trailing commas"),
        pytest.param(CLEAN.replace("2024-01-0", "2024/1/"), "table.csv", id="slashes"),
        pytest.param(CLEAN.replace("2024-01-", "202401"), "table.csv", id="compact dates"),
        pytest.param(CLEAN.replace("date", "Fecha"), "table.csv", id="another name"),
        pytest.param(
            "a,when,b °C\n1.5,2024-01-01,-2\n2.5,2024-01-02,1e3\n3.5,2024-01-03,0",
            "table.csv",
            id="dates second",
        ),
    ],
)
def test_forms_of_one_table(read, content, name):
    table = read(content, name)
    assert table.frame.to_dict("list") == {"a": [1.5, 2.5, 3.5], "b °C": [-2, 1000, 0]}
    assert list(table.frame.index) == list(pd.date_range("2024-01-01", periods=3, tz="UTC"))
    assert table.notes() == []


def test_rows_stand_as_they_are(read):
    days = [1, 2, 2, 9, 10]
    table = read("date,a\n" + "".join(f"2024-01-{day:02},{-9999 * row}\n" for row, day in enumerate(days)))
    assert table.frame["a"].tolist() == [0, -9999, -19998, -29997, -39996]
    assert table.notes() == ["Rows that repeat a date, kept as they stand: 1."]


def test_blanks_are_counted_and_a_blank_column_is_dropped(read):
    table = read("date,a,empty,b\n2024-01-01,1,,NA\n2024-01-02,,,4\n")
    assert table.frame.fillna(math.inf).to_dict("list") == {"a": [1, math.inf], "b": [math.inf, 4]}
    assert table.notes() == [
        "Dropped the blank column 'empty'.",
        "Blank cells, left out of the loss and the scores: 2.",
    ]


@pytest.mark.parametrize("day", ["2022-03-26", "2022-10-29"])
def test_offsets_across_a_clock_change_are_one_hour_apart(read, day):
    dates = pd.date_range(day, periods=72, freq="h", tz="Europe/Berlin", name="date")
    table = read(pd.DataFrame({"a": range(72)}, index=dates).to_csv())
    assert list(table.frame.index) == list(dates)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "the file is empty"),
        ("date,a\n", "no rows under the header"),
        ("date,a\n2024-01-01,\n", "no numbers beside the dates"),
        ("date;a\n2024-01-01;1,5\n", "line 1 is 'date;a'; expected a header with commas"),
        ("Report,,\n" + CLEAN, "column 2 has no name on line 1"),
        (",date,a\n0,2024-01-01,1\n", "column 1 has no name"),
        (CLEAN.partition("\n")[2], "first row holds the date '2024-01-01'; expected a header"),
        ("date,a,a\n2024-01-01,1,2\n", "has 'a' 2 times"),
        (CLEAN + "2024-01-04,4.5\n", "line 5 has 2 cells"),
        ("date,a\n2024-01-01,1,5\n", "line 2 has 3 cells"),
        ("a,b\n1,2\n3,4\n", "no date column"),
        ("date,a\n01-04-2020,1\n02-04-2020,2\n", "'01-04-2020'; expected a date with the year first"),
        (CLEAN + "\nTotal,7.5,998\n", "'date' on line 6 is 'Total'"),
        (CLEAN + ",7.5,998\n", "'date' on line 5 is blank"),
        (CLEAN + "2023-12-31,0,0\n", "line 5 is '2023-12-31'; expected no date earlier than the row above"),
        ("date,id,y\n2024-01-01,1,5\n2024-01-01,2,6\n2024-01-02,1,7\n2024-01-02,2,8\n", "many dates repeat"),
        (CLEAN.replace("2.5", '"2,5"'), "'a' on line 3 is '2,5'; expected a finite number"),
        (CLEAN.replace("2.5", "inf"), "'a' on line 3 is 'inf'"),
        ("date,a\n2024-01-01,True\n2024-01-02,False\n", "'a' on line 2 is 'True'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0), r"must end in \.gz"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_anything_else_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(ValueError, match=f"table.csv.*{cause}"):
        read(content)


@pytest.mark.parametrize(
    "content", [CLEAN.encode(), gzip.compress(CLEAN.encode())[:-12]], ids=["plain", "cut off"]
)
def test_a_damaged_gzip_file_is_refused(read, content):
    with pytest.raises(ValueError, match="not a whole gzip file"):
        read(content, "table.csv.gz")
