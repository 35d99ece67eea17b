import math

import pytest
import torch

from ssmkernels.forecasting.windows import Panel, Windows


def everything(windows):
    (batch,) = windows.batches(torch.arange(len(windows)), len(windows))
    return batch


def test_windows_of_several_series_equal_plain_slices():
    series = [torch.randn(20, 3), torch.randn(6, 3), torch.randn(30, 3)]
    spans = [range(10, 20), range(6), range(2, 15)]
    expected = [
        one[origin - 4 : origin + 2]
        for one, span in zip(series, spans, strict=True)
        for origin in span
        if origin >= 4 and origin + 1 in span
    ]
    history, target, valid = everything(Windows(Panel(series), spans, lookback=4, horizon=2))
    assert torch.equal(torch.cat([history, target], dim=1), torch.stack(expected))
    assert valid.all()


def test_batches_follow_the_order_and_split_windows_never_variates():
    series = torch.randn(30, 100)
    order = torch.randperm(25)
    batches = list(Windows(Panel([series]), [range(30)], 4, 2).batches(order, 10))
    assert [batch.target.shape for batch in batches] == [(10, 2, 100), (10, 2, 100), (5, 2, 100)]
    assert torch.equal(torch.cat([batch.history[:, 0] for batch in batches]), series[order])


def test_windows_are_views_of_the_panel():
    panel = Panel([torch.zeros(10, 1)])
    windows = Windows(panel, [range(10)], 4, 2)
    panel.values += 1
    assert everything(windows).history.eq(1).all()


def test_gaps_are_filled_from_their_own_series_past_and_masked():
    gap = math.nan
    series = [torch.tensor([1, gap, 3, gap, 5.0])[:, None], torch.tensor([gap, 7, gap, 8, gap])[:, None]]
    history, _, valid = everything(Windows(Panel(series), [range(5)] * 2, lookback=3, horizon=2))
    assert history[..., 0].tolist() == [[1, 1, 3], [0, 7, 7]]
    assert valid[..., 0].tolist() == [[False, True], [True, False]]


def test_a_short_series_is_named_and_not_dropped():
    panel = Panel([torch.zeros(500, 1), torch.zeros(30, 1)])
    with pytest.raises(ValueError, match=r"series 1 has 30 rows.*96 rows of history and 24 of target"):
        Windows(panel, [range(500), range(30)], 96, 24)
