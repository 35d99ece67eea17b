"""`causal_conv1d_update` and `selective_state_update` against upstream, in every form that upstream takes."""

import pytest
import torch

import ssmkernels
from tests.ops.upstream_helpers import HALVES, assert_agree, skip_unless_served

BATCH, CHANNELS, STATE = 3, 20, 5
POOL, SLOTS = 6, [4, -1, 1]
STATE_AND_INDICES = {
    "causal_conv1d_update": ("conv_state", "conv_state_indices"),
    "selective_state_update": ("state", "state_batch_indices"),
}


@pytest.fixture
def compare(backend, upstream):
    def check(op, tensors, by_reference=False, **options):
        skip_unless_served(op, backend)
        state_name, indices_name = STATE_AND_INDICES[op]
        device = torch.device("cpu") if by_reference else backend.device
        theirs = getattr(upstream(device), op)
        if indices_name in tensors and device.type == "cpu":
            theirs = on_a_pool(theirs, state_name, indices_name)

        def results(function, device):
            arguments = {name: moved(tensor, device) for name, tensor in tensors.items()}
            return {"out": function(**arguments, **options), "state": arguments[state_name]}

        ours = results(getattr(ssmkernels, op), backend.device)
        assert_agree(ours, results(theirs, device), tensors["x"].dtype)

    return check


def moved(tensor, device):
    """A copy with the same strides, also where they are 0."""
    memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    return memory.to(device, copy=True).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_a_pool(reference, state_name, indices_name):
    """Upstream's references take no indices. Its kernels give zeros for a negative one, and touch no slot."""

    def update(**arguments):
        pool, slots = arguments.pop(state_name), arguments.pop(indices_name)
        state, live = pool[slots], slots >= 0
        out = reference(**arguments, **{state_name: state})
        pool[slots[live]], out[~live] = state[live], 0
        return out

    return update


def draw_convolution(width=4, memory=4, length=(), rows=BATCH, dtype=torch.float32):
    return {
        "x": torch.randn(BATCH, CHANNELS, *length).to(dtype),
        "conv_state": torch.randn(rows, CHANNELS, memory).to(dtype),
        "weight": torch.randn(CHANNELS, width),
        "bias": torch.randn(CHANNELS),
    }


@pytest.mark.parametrize("length", [(), (1,), (6,)], ids=str)
@pytest.mark.parametrize(("width", "memory", "activation"), [(2, 1, "swish"), (3, 7, None), (4, 4, "silu")])
def test_convolution(width, memory, activation, length, compare):
    compare("causal_conv1d_update", draw_convolution(width, memory, length), activation=activation)


def test_convolution_channel_last_and_without_a_bias(compare):
    tensors = draw_convolution(length=(2,))
    del tensors["bias"]
    tensors |= {name: tensors[name].mT.contiguous().mT for name in ("x", "conv_state")}
    compare("causal_conv1d_update", tensors)


@pytest.mark.parametrize("length", [(), (3,)], ids=str)
@pytest.mark.parametrize(("ring", "pool"), [(True, False), (False, True), (True, True)])
def test_convolution_in_a_ring_or_a_pool(ring, pool, length, compare):
    tensors = draw_convolution(memory=5, length=length, rows=POOL if pool else BATCH)
    if ring:
        tensors["cache_seqlens"] = torch.tensor([0, 7, 1004], dtype=torch.int32)
    if pool:
        tensors["conv_state_indices"] = torch.tensor(SLOTS, dtype=torch.int32)
    compare("causal_conv1d_update", tensors, activation="silu")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_convolution_in_half_precision(dtype, compare):
    compare("causal_conv1d_update", draw_convolution(dtype=dtype), activation="silu")


def draw_scan(heads=None, groups=None, rows=BATCH, dtype=torch.float32, state_dtype=torch.float32):
    channels = (heads, CHANNELS // heads) if heads else (CHANNELS,)
    x, z = torch.randn(2, BATCH, *channels).to(dtype)
    B, C = torch.randn(2, BATCH, *([groups] if heads else []), STATE).to(dtype)
    return {
        "state": torch.randn(rows, *channels, STATE).to(state_dtype),
        "x": x,
        "dt": torch.rand(BATCH, *channels).to(dtype),
        "A": -0.5 - torch.rand(*channels, STATE),
        "B": B,
        "C": C,
        "D": torch.randn(channels),
        "z": z,
        "dt_bias": torch.rand(channels),
    }


@pytest.mark.parametrize("pool", [False, True], ids=["rows", "pool"])
@pytest.mark.parametrize(("heads", "groups"), [(None, None), (4, 1), (4, 2)])
def test_scan(heads, groups, pool, compare):
    tensors = draw_scan(heads, groups, POOL if pool else BATCH)
    if pool:
        tensors["state_batch_indices"] = torch.tensor(SLOTS, dtype=torch.int32)
    compare("selective_state_update", tensors, dt_softplus=True)


@pytest.mark.parametrize("absent", [("z",), ("D",), ("D", "z", "dt_bias")], ids="-".join)
def test_scan_without_optional_tensors(absent, compare):
    tensors = {name: tensor for name, tensor in draw_scan().items() if name not in absent}
    # Upstream's kernel cannot be launched without D or dt_bias.
    compare("selective_state_update", tensors, by_reference="D" in absent)


def test_scan_with_one_rate_for_each_head(compare):
    """As Mamba-2 calls it, with strides of 0."""
    tensors = draw_scan(heads=4, groups=2)
    tensors |= {name: tensors[name][..., :1].expand_as(tensors[name]) for name in ("dt", "D", "dt_bias")}
    tensors["A"] = tensors["A"][:, :1, :1].expand_as(tensors["A"])
    compare("selective_state_update", tensors, dt_softplus=True)


@pytest.mark.parametrize("state", ["half", "single"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_scan_in_half_precision(dtype, state, compare):
    tensors = draw_scan(dtype=dtype, state_dtype=dtype if state == "half" else torch.float32)
    compare("selective_state_update", tensors, dt_softplus=True)
