import pytest

from ssmkernels.forecasting.splits import split_rows


@pytest.mark.parametrize(
    ("text", "rows", "ends"),
    [
        ("0.7,0.1,0.2", 52_696, (36_887, 42_157, 52_696)),  # Weather's standard split.
        ("0.7,0.1,0.2", 90, (63, 72, 90)),
        ("8640,11520,14400", 17_420, (8640, 11_520, 14_400)),
    ],
)
def test_boundaries(text, rows, ends):
    assert split_rows(text, rows, 8, 4) == (range(ends[0]), range(*ends[:2]), range(*ends[1:]))


@pytest.mark.parametrize(
    "text", ["0.7,0.3", "0.7,0.2,0.2", "0.8,0,0.2", "70,10,20", "10,20.5,30", "a,b,c", ""]
)
def test_a_malformed_split_is_refused(text):
    with pytest.raises(ValueError, match="expected three fractions"):
        split_rows(text, 1000, 8, 4)


@pytest.mark.parametrize(
    ("text", "rows", "message"),
    [
        ("0.7,0.1,0.2", 30, "30 rows leaves 21 for training, which needs 120"),
        ("0.7,0.1,0.2", 200, "200 rows leaves 20 for validation, which needs 24"),
        ("200,300,323", 500, "leaves 23 for test, which needs 24"),
        ("200,300,501", 500, "ends at row 501, but the table has 500 rows"),
    ],
)
def test_too_few_rows_are_reported_with_the_numbers(text, rows, message):
    with pytest.raises(ValueError, match=message):
        split_rows(text, rows, 96, 24)
