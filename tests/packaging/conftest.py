import shutil

import pytest

BUILD_FILES = ("setup.py", "pyproject.toml", "MANIFEST.in", "Makefile", "README.md", "LICENSE")


@pytest.fixture
def project(tmp_path, pytestconfig):
    """A copy of the unbuilt source, in a path that needs quoting."""
    copy = tmp_path / "a project's copy"
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("csrc", "models", "ssmkernels"):
        shutil.copytree(pytestconfig.rootpath / name, copy / name, symlinks=True, ignore=built)
    for name in BUILD_FILES:
        shutil.copy(pytestconfig.rootpath / name, copy)
    return copy
