"""What a wheel and an sdist hold, and that they work once installed."""

import sys
import sysconfig
import tarfile
import zipfile

import pytest

from tests.packaging.building import build, install, run

NO_COMPILER = "no-such-compiler"
MAMBA_CALL = "import torch, ssmkernels; ssmkernels.nn.Mamba(16)(torch.randn(1, 8, 16))"
FIRST_CALL = "import torch, ssmkernels; ssmkernels.nn.S5(4)(torch.randn(1, 3, 4))"


def plant_stale_files(project):
    """Leave files where earlier builds would have: in place, and in setuptools' usual folders."""
    for root in (".", "build/lib", f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"):
        library = project / root / "ssmkernels/backends/libcpu_stale.so"
        library.parent.mkdir(parents=True, exist_ok=True)
        library.touch()
    (project / "csrc/cpu/stale.o").touch()
    (project / "ssmkernels.egg-info").mkdir()
    (project / "ssmkernels.egg-info/SOURCES.txt").write_text("ssmkernels/backends/libcpu_stale.so\n")


def only_wheel(project):
    (wheel,) = project.glob("dist/*.whl")
    return wheel, zipfile.ZipFile(wheel).namelist()


def modules_of(project):
    modules = {path.relative_to(project).as_posix() for path in project.glob("ssmkernels/**/*.py")}
    return modules | {f"ssmkernels/{path.relative_to(project)}" for path in project.glob("models/**/*.py")}


@pytest.mark.usefixtures("cpu_backend")
def test_wheel_from_sdist_installs_and_trains(project, tmp_path, pytestconfig):
    plant_stale_files(project)
    modules = modules_of(project)
    odd_folder = tmp_path / "a scratch folder"
    odd_folder.mkdir()
    (odd_folder / "torch.py").write_text("raise ImportError('the build may not need torch')")
    # Optimising would take most of this test's time, and other tests cover that code.
    build(project, CXXFLAGS="-O0", PYTHONPATH=odd_folder, TMPDIR=odd_folder)

    with tarfile.open(next(project.glob("dist/*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "stale" in name]
    wheel, names = only_wheel(project)
    assert "-py3-none-" in wheel.name and not wheel.stem.endswith("-any")
    assert {name for name in names if name.endswith(".py")} == modules
    assert "ssmkernels/py.typed" in names

    programs = install(wheel, tmp_path / "an environment")
    assert "slow reference" not in run(programs / "python", "-c", MAMBA_CALL, cwd=tmp_path)
    run(sys.executable, pytestconfig.rootpath / "examples/make_series.py", tmp_path / "series.csv")
    train = "train series.csv --model decompssm --horizon 4 --lookback 8 --split 100,150,200 --epochs 1"
    output = run(programs / "ssmkernels", *train.split(), "--device", "cpu", "--out", "run", cwd=tmp_path)
    assert "slow reference" not in output
    assert (tmp_path / "run/model.safetensors").exists()


def test_installs_without_a_compiler_and_says_why(project, tmp_path):
    plant_stale_files(project)
    assert build(project, "--wheel", CXX=NO_COMPILER).count("skipping its CPU kernels") == 1
    wheel, names = only_wheel(project)
    assert wheel.name.endswith("-py3-none-any.whl")
    assert not [name for name in names if name.endswith(".so")]

    programs = install(wheel, tmp_path / "an environment")
    report = run(programs / "ssmkernels", "check", cwd=tmp_path)
    assert "served by reference" in report and "compiler" in report
    warning = run(programs / "python", "-c", f"{FIRST_CALL}; {MAMBA_CALL}", cwd=tmp_path)
    assert "slow reference" in warning and "compiler" in warning


@pytest.mark.usefixtures("cpu_backend")
def test_a_compile_error_fails_the_build(project):
    for source in project.glob("csrc/cpu/*.cpp"):
        source.write_text("#error planted fault\n")
    assert "planted fault" in build(project, "--wheel", succeeds=False)
    assert not list(project.glob("dist/*.whl"))
