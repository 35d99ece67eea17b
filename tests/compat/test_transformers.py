"""Real transformers models on our CPU kernels, against the same models in plain PyTorch."""

import importlib.util
from pathlib import Path

import pytest
import torch

from tests.compat.running import ROOT, python
from tests.contract.tolerance import GRADIENT_BOUND, OUTPUT_BOUND, relative_error

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers"),
    pytest.mark.usefixtures("cpu_backend"),
]
PROBE = Path(__file__).with_name("transformers_probe.py")
SEQUENCE_OPS = {("causal_conv1d_fn", "cpu"), ("selective_scan_fn", "cpu")}
STEP_OPS = {("causal_conv1d_update", "cpu"), ("selective_state_update", "cpu")}


# One test, because each parallel worker would start these processes again.
def test_models_give_the_plain_results_whenever_it_is_installed(tmp_path, subtests):
    python(PROBE, tmp_path)
    python("-m", "ssmkernels.compat", PROBE, tmp_path)
    plain = torch.load(tmp_path / "plain.pt")
    for stage in ("early", "late"):
        for name, results in torch.load(tmp_path / f"{stage}.pt").items():
            with subtests.test(f"{name}, installed {stage}"):
                assert_same_results(results, plain[name])
                assert not plain[name]["training_calls"] | plain[name]["generating_calls"]
                # Mamba-2's scan over a sequence is not ours.
                sequence_ops = {("causal_conv1d_fn", "cpu")} if name == "mamba2" else SEQUENCE_OPS
                assert results["training_calls"] == sequence_ops
                assert results["generating_calls"] == sequence_ops | STEP_OPS
                assert results["took_shortcut"] == (name in ("mamba", "mamba_hooked"))


def assert_same_results(results, plain):
    assert torch.equal(results["generated"], plain["generated"])
    for name in ("logits", "generated_logits"):
        assert relative_error(results[name], plain[name]) <= OUTPUT_BOUND, name
    assert results["gradients"].keys() == plain["gradients"].keys()
    for name, gradient in results["gradients"].items():
        assert relative_error(gradient, plain["gradients"][name]) <= GRADIENT_BOUND, name


def test_the_example_learns_its_sentence():
    child = python(ROOT / "examples/transformers_mamba.py")
    assert "A selective scan keeps what matters and forgets the rest." in child.stdout
    assert "falling back" not in child.stderr
