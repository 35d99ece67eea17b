import dataclasses

import pytest
import torch

from bench import record, report, runner, suite
from bench.cases import CASES
from bench.contest import OURS, Case, Contest, Setting, Target, differentiated, variant

SETTING = Setting((1000,), torch.device("cpu"), torch.float32)
HEAD = {"device": "a CPU", "device_type": "cpu", "date": "", "commit": "", "versions": {}, "kernels": {}}


def absent():
    import a_peer_that_is_not_installed  # noqa: F401


def crowded_out(x):
    def fail():
        raise torch.OutOfMemoryError("no room")

    return dataclasses.replace(differentiated(lambda x: 2 * x, [x], x), train=fail)


def doubling(setting):
    x = torch.randn(setting.shape)
    functions = {OURS: lambda x: 2 * x, "sum": lambda x: x + x, "wrong": lambda x: 3 * x}
    contenders = {name: lambda f=f: differentiated(f, [x], x) for name, f in functions.items()}
    return Contest(contenders | {"absent": absent, "large": lambda: crowded_out(x)}, moved_bytes=4 * x.nbytes)


def test_only_peers_that_run_and_agree_are_timed():
    entries = runner.measure(Case("doubling", "size", {}, (), (), doubling, {}), SETTING, 0)["contenders"]
    assert entries["sum"]["train"] > 0
    assert entries[OURS]["peak_bytes"] >= 8000
    assert set(entries["wrong"]) == {"missing"} and "differ from ours" in entries["wrong"]["missing"]
    assert "a_peer_that_is_not_installed" in entries["absent"]["missing"]
    assert entries["large"] == {"missing": "OutOfMemoryError: no room"}


def row(shape, ours, peer):
    contenders = {
        OURS: {"forward": ours, "train": ours, "first_call": ours, "peak_bytes": 1},
        "slow": {"train": 10 * peer},
        "fast": {"train": peer},
        "absent": {"missing": "not installed"},
    }
    limit = {"kind": "copy", "train": ours / 2}
    sizes = {"shape": shape, "tensor_bytes": 100}
    return {"case": "s5_scan", "dtype": "float32", "limit": limit, "contenders": contenders, **sizes}


def test_the_report_keeps_losing_rows_and_names_misses():
    assert CASES["s5_scan"].targets["cpu"] == Target(8, 3)
    text = report.markdown(HEAD | {"rows": [row([1, 2, 3], 1.0, 0.5), row([4, 5, 6], 1.0, 200.0)]})
    assert "fast, 500 ms" in text
    assert "Geometric mean: 10.0×; target 8.0×, met" in text
    assert "Least ratio: 0.50×; target 3.0×, **missed**" in text
    assert "absent is missing at (1, 2, 3): not installed" in text
    assert "Changed since this run: selective_scan, C++; " in text


def test_each_phase_has_its_own_fastest_peer_and_a_variant_is_no_peer():
    contenders = {
        OURS: {"forward": 1.0, "train": 2.0, "first_call": 1.0, "peak_bytes": 80},
        variant("channel-last"): {"forward": 0.5, "train": 1.0},
        "quick forward": {"forward": 13.0, "train": 90.0},
        "quick backward": {"forward": 20.0, "train": 40.0},
    }
    scan = row([1, 2, 3, 4], 1, 1) | {"case": "selective_scan", "state_updates": 60, "contenders": contenders}
    text = report.markdown(HEAD | {"rows": [scan]})
    assert "quick forward, 13 s" in text and "quick backward, 40 s" in text and "500 ms, 26.0×" in text
    assert "Geometric mean: 13.0×; target 12.0×, met" in text
    assert "Geometric mean: 20.0×; target 30.0×, **missed**" in text
    assert "state update at (1, 2, 3, 4): 0.50; target at most 0.60, met" in text


def test_each_family_of_peers_has_its_own_ratio_and_verdict():
    ours = {"forward": 0.3e-3, "train": 1.0, "first_call": 1.0, "peak_bytes": 130}
    peers = {"chunked scan": {"forward": 1.0, "train": 1.5}, "usual S4D": {"forward": 2.0, "train": 5.0}}
    scan = row([64, 1024, 768, 32, 1], 1, 1) | {"case": "s4d_conv", "dtype": "bfloat16"}
    scan |= {"contenders": {OURS: ours, **peers}, "yardsticks": {"at one rate": {"train": 0.8}}}
    text = report.markdown(HEAD | {"device_type": "cuda", "rows": [scan]})
    assert "Geometric mean: 1.50×; target 2.0×, **missed**" in text
    assert "Geometric mean against usual S4D: 5.0×; target 4.0×, met" in text
    assert "Time at (64, 1024, 768, 32, 1): 300 µs; target at most 200 µs, **missed**" in text
    assert "gradients: 1.80×; target at most 2.0×, met" in text
    assert "Time over that at one rate" in text and "1.25×" in text


def test_the_most_valuable_rows_come_first_and_those_out_of_time_are_named(tmp_path):
    path = tmp_path / "record.json"
    record.update(path, **HEAD)
    left = suite.run(["s4d_step", "TimeSSM", "s4d_conv"], torch.device("cuda"), path, seconds=0)
    order = ("s4d_conv", "TimeSSM", "s4d_step")
    assert left == [f"{name} in {dtype}" for dtype in ("bfloat16", "float32") for name in order]


def test_a_record_keeps_the_rows_of_unchanged_kernels(tmp_path):
    path = tmp_path / "record.json"
    record.begin(path, SETTING.device)
    kernels = record.load(path)["kernels"] | {"causal_conv1d, C++": "older"}
    # A peer that is not installed may have joined the list since.
    versions = record.installed_versions(record.load(path))
    record.update(
        path,
        kernels=kernels,
        versions=versions,
        rows=[{"case": name} for name in ("nn.Mamba", "selective_scan")],
    )
    record.begin(path, SETTING.device)
    assert record.load(path)["rows"] == [{"case": "selective_scan"}]


def test_every_kernel_has_a_hash_of_its_sources():
    tables = record.KERNEL_SOURCES.values()
    hashed = record.source_files(pattern for table in tables for each in table.values() for pattern in each)
    kernels = ("csrc/cpu/*.cpp", "csrc/cuda/*.cu", "csrc/math/*", "ssmkernels/ops/**/triton*.py")
    assert {path.resolve() for pattern in kernels for path in record.ROOT.glob(pattern)} <= set(hashed)
    for table in tables:
        assert {name.partition(",")[0] for name in table} == {
            op for case in CASES.values() for op in case.ops
        }


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_random_shapes_follow_their_seed(case):
    assert runner.random_shapes(case, 1) == runner.random_shapes(case, 1) != runner.random_shapes(case, 2)
