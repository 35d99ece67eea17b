"""Running the build and what it made, away from the checkout and without a network."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path


def run(*command, cwd=None, succeeds=True, **variables):
    """What `command` printed, with `variables` added to its environment. By default builds skip CUDA."""
    child = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | {"CUDACXX": "no-such-compiler"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # keeps setup.py's warning off the developer's terminal
    )
    assert (child.returncode == 0) == succeeds, child.stdout[-5000:]
    return child.stdout


def build(project, *options, **settings):
    """Build distributions into `project`/dist, and return the log."""
    return run(sys.executable, "-m", "build", "--no-isolation", *options, cwd=project, **settings)


def build_libraries(project, compiler):
    """Build in place with `compiler`, which may not warn, and return the folder of the libraries."""
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=project, CXX=compiler, CXXFLAGS="-Werror")
    return project / "ssmkernels/backends"


def install(wheel, folder):
    """Install `wheel` into a new environment that borrows this one's dependencies. Returns its bin/."""
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-index", "--no-deps", wheel)
    # Python does not read the .pth files of a folder added this way, so the editable install stays out.
    own = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (own / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"
