import os
import subprocess
import sys

import pytest

from bench import gpu, plot, record, report, smoke
from bench.cases import CASES
from ssmkernels.backends import FUSED_BACKENDS_OF
from tests.cuda import host


def test_a_visit_rehearses_on_the_cpu(tmp_path):
    pytest.importorskip("triton")
    path = tmp_path / "record.json"
    command = [sys.executable, "-m", "bench", "gpu", "--dry-run", "--out", path]
    # Inductor would spend minutes on C++ for the compiled peers, and a GPU uses none of that.
    subprocess.run(command, cwd=record.ROOT, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"}, check=True)
    saved = record.load(path)
    assert list(saved["stages"]) == list(gpu.STAGES)
    assert saved["stages"]["timings"] == "done"
    assert [row["case"] for row in saved["rows"]] == list(CASES)
    for row in saved["rows"]:
        assert all(report.fastest_peer(row, phase) for phase in report.targets_of(row, "cpu")), row
        for name, entry in row["contenders"].items():
            assert entry.get("missing", "ModuleNotFoundError").startswith("ModuleNotFoundError"), (name, row)
    assert saved["sweep"][0]["backward"]
    assert host.absence() or saved["cuda_sweep"][0]["backward"]
    assert saved["kernels"] == record.kernel_hashes("cpu")
    plot.draw([saved], tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_smoke_test_has_every_op():
    assert set(smoke.CALLS) == set(FUSED_BACKENDS_OF)


def test_a_stage_survives_the_failure_of_another(tmp_path, monkeypatch):
    scripts = {"smoke": "raise SystemExit(3)", "sweep": "print('done')"}
    monkeypatch.setattr(gpu, "_command", lambda stage, *_: [sys.executable, "-c", scripts[stage]])
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    path = tmp_path / "record.json"
    assert gpu.run(list(scripts), path, dry_run=True, commit="abc") == 1
    assert record.load(path)["stages"] == {"smoke": "FAILED (3): ", "sweep": "done"}


def test_a_slow_stage_leaves_time_for_the_next(tmp_path, monkeypatch):
    scripts = {"smoke": "import time; time.sleep(600)", "timings": "print('done')"}
    monkeypatch.setattr(gpu, "_command", lambda stage, *_: [sys.executable, "-c", scripts[stage]])
    monkeypatch.setattr(gpu, "STAGES", {"smoke": 1, "timings": gpu._VISIT_SECONDS})
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    path = tmp_path / "record.json"
    assert gpu.run(list(scripts), path, dry_run=True, commit="abc") == 1
    stages = record.load(path)["stages"]
    assert stages["smoke"].startswith("FAILED: stopped after") and stages["timings"] == "done"
