import pytest
import torch

import ssmkernels
from ssmkernels.models import shortcut_mamba
from ssmkernels.models.shortcut_mamba import ShortcutMamba
from ssmkernels.nn import Mamba
from tests.models.helpers import assert_results_match, layer_results

# The input's shape, and that of the B which reaches the scan, for 7 states.
ONE_TOKEN, ONE_CHANNEL = ((20, 1, 5), (20, 5, 1)), ((3, 19, 1), (1, 7, 19))


def make_layers(width):
    plain, short = Mamba(width, 7, 2, 1, dt_min=0.1, dt_max=1), ShortcutMamba(width, 7, 2, 1)
    for parameter in plain.parameters():
        parameter.data += 0.5 * torch.randn_like(parameter)
    short.load_state_dict(plain.state_dict())
    return plain, short


@pytest.fixture
def shapes_of_B(monkeypatch):
    shapes, scan = [], shortcut_mamba.selective_scan_fn

    def recording(u, delta, A, B, *arguments, **options):
        shapes.append(B.shape)
        return scan(u, delta, A, B, *arguments, **options)

    monkeypatch.setattr(shortcut_mamba, "selective_scan_fn", recording)
    return shapes


@pytest.mark.parametrize(("shape", "shape_of_B"), [ONE_TOKEN, ONE_CHANNEL], ids=["one token", "one channel"])
def test_a_shortcut_gives_the_layers_output_and_gradients(backend, shapes_of_B, shape, shape_of_B):
    if shape[1] == 1 and backend.for_gpu:
        pytest.skip("only the CPU folds")
    plain, short = make_layers(shape[2])
    tokens, d_out = torch.randn(2, *shape)
    actual = layer_results(short.to(backend.device), tokens.to(backend.device), d_out.to(backend.device))
    assert shapes_of_B == [shape_of_B]
    with ssmkernels.backend("reference"):
        expected = layer_results(plain.double(), tokens.double(), d_out.double())
    assert_results_match(actual, expected)


@pytest.mark.parametrize("shape", [(2, 1, 5), (20, 2, 5)], ids=["few rows", "a sequence"])
def test_other_shapes_take_the_layers_own_path(shapes_of_B, shape):
    (plain, short), tokens = make_layers(5), torch.randn(shape)
    assert torch.equal(short(tokens), plain(tokens)) and not shapes_of_B


@pytest.mark.parametrize("shape", [ONE_TOKEN[0], ONE_CHANNEL[0]], ids=["one token", "one channel"])
def test_options_and_hooks_are_not_skipped(shape):
    (plain, short), tokens = make_layers(shape[2]), torch.randn(shape)
    assert torch.equal(short(tokens, reverse=True), plain(tokens, reverse=True))
    for layer in (plain, short):
        layer.x_proj.register_forward_hook(lambda _, inputs, output: 2 * output)
    assert torch.equal(short(tokens), plain(tokens))
