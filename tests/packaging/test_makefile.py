"""Which torch the Makefile installs, given indexes of empty stand-ins."""

import os
import shutil
import sys
import zipfile

import pytest

from tests.packaging.building import run

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("make"), reason="needs make, and only Linux has the choice"
)


def make_index(folder, versions):
    (folder / "torch").mkdir(parents=True)
    links = []
    for version in versions:
        name, info = f"torch-{version}-py3-none-any.whl", f"torch-{version}.dist-info"
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
        links.append(f'<a href="{name}">{name}</a>')
    (folder / "torch/index.html").write_text(f"<!DOCTYPE html>{''.join(links)}")
    return folder.as_uri()


@pytest.mark.parametrize(
    ("own_versions", "expected"),
    [(["2.11+cpu", "2.12+cpu", "2.14"], "2.12+cpu"), (["2.14"], "2.13+cpu")],
    ids=["from_pips_own_sources", "from_the_cpu_index"],
)
def test_takes_a_cpu_torch_without_a_driver(own_versions, expected, project, tmp_path):
    cpu_index = make_index(tmp_path / "cpu", ["2.13+cpu"])
    settings = [f"PYTHON='{sys.executable}'", "HAS_NVIDIA_DRIVER=", f"TORCH_CPU_INDEX={cpu_index}"]
    pip_settings = {name: "" for name in os.environ if name.startswith("PIP_")}
    pip_settings |= {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_INDEX_URL": make_index(tmp_path / "own", own_versions),
    }
    run("make", ".venv/torch.stamp", *settings, cwd=project, **pip_settings)
    installed = project.glob(".venv/lib/*/site-packages/torch-*")
    assert [path.name for path in installed] == [f"torch-{expected}.dist-info"]
