import pytest
import torch

from bench import report, runner
from bench.cases import CASES
from bench.contest import OURS, Case, Contest, Setting, Target, differentiated

SETTING = Setting((1000,), torch.device("cpu"), torch.float32)


def absent():
    import a_peer_that_is_not_installed  # noqa: F401


def doubling(setting):
    x = torch.randn(setting.shape)
    functions = {OURS: lambda x: 2 * x, "sum": lambda x: x + x, "wrong": lambda x: 3 * x}
    contenders = {name: lambda f=f: differentiated(f, [x], x) for name, f in functions.items()}
    return Contest(contenders | {"absent": absent}, moved_bytes=4 * x.nbytes)


def test_only_peers_that_run_and_agree_are_timed():
    entries = runner.measure(Case("doubling", "size", {}, (), (), doubling, {}), SETTING, 0)["contenders"]
    assert entries["sum"]["train"] > 0
    assert entries[OURS]["peak_bytes"] >= 8000
    assert set(entries["wrong"]) == {"missing"} and "differ from ours" in entries["wrong"]["missing"]
    assert "a_peer_that_is_not_installed" in entries["absent"]["missing"]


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
    head = {"device": "a CPU", "device_type": "cpu", "date": "", "commit": "", "versions": {}, "kernels": {}}
    text = report.markdown(head | {"rows": [row([1, 2, 3], 1.0, 0.5), row([4, 5, 6], 1.0, 200.0)]})
    assert "fast, 500 ms" in text
    assert "Geometric mean: 10.0×; target 8.0×, met" in text
    assert "Least ratio: 0.50×; target 3.0×, **missed**" in text
    assert "absent is missing at (1, 2, 3): not installed" in text
    assert "Changed since this run: s5_scan, C++" in text


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_random_shapes_follow_their_seed(case):
    assert runner.random_shapes(case, 1) == runner.random_shapes(case, 1) != runner.random_shapes(case, 2)
