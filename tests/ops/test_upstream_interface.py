"""Our signatures against upstream's, and the loader that supplies upstream."""

import inspect
import sys
import types

import pytest

import bench.upstream
import ssmkernels

OPS = ("selective_scan_fn", "selective_state_update", "causal_conv1d_fn", "causal_conv1d_update")


@pytest.mark.parametrize("op", OPS)
def test_our_signature_begins_with_upstreams(op, upstream):
    upstream()
    ours, theirs = (
        [
            (each.name, each.kind, each.default)
            for each in inspect.signature(getattr(source, op)).parameters.values()
        ]
        for source in (ssmkernels, bench.upstream.public())
    )
    assert ours[: len(theirs)] == theirs
    for name, kind, default in ours[len(theirs) :]:
        assert kind is inspect.Parameter.KEYWORD_ONLY and default is not inspect.Parameter.empty, name


def test_loading_neither_sees_nor_disturbs_another_claim_to_the_names(upstream, monkeypatch):
    upstream()
    monkeypatch.setitem(sys.modules, "mamba_ssm", types.ModuleType("mamba_ssm"))

    def import_state():
        names = {
            name: module
            for name, module in sys.modules.items()
            if name.startswith(("mamba_ssm", "causal_conv1d"))
        }
        return names, list(sys.path), list(sys.meta_path)

    before = import_state()
    assert bench.upstream.module("mamba_ssm.modules.block").Block.__module__ == "mamba_ssm.modules.block"
    assert import_state() == before
