"""The package, its layers and its models need only torch."""

import subprocess
import sys

OPTIONAL = ("triton", "accelerate", "numpy", "pandas", "safetensors", "tqdm")
USE_THE_PACKAGE = """
import ssmkernels, ssmkernels.models
ssmkernels.nn.S5(4)(torch.randn(1, 3, 4)).sum().backward()
"""


def output_of(script, root):
    child = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout.strip()


def test_no_optional_package_is_imported(pytestconfig):
    # torch itself imports numpy and tqdm where it finds them.
    script = f"import sys, torch\nbefore = set(sys.modules)\n{USE_THE_PACKAGE}"
    script += f"print([name for name in {OPTIONAL} if name in set(sys.modules) - before])"
    assert output_of(script, pytestconfig.rootpath) == "[]"


def test_no_optional_package_is_needed(pytestconfig):
    script = f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL}))\nimport torch\n{USE_THE_PACKAGE}"
    assert output_of(script + "print('ran')", pytestconfig.rootpath) == "ran"
