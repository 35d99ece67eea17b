from dataclasses import replace
from functools import partial

import pytest

from ssmkernels import backends
from tests.contract.backends import BACKENDS, CUDA

_BY_NAME = {backend.name: backend for backend in BACKENDS}
# As on a GPU, the CUDA back end hands scans of length 1 to Triton.
_BY_NAME["cuda"] = replace(CUDA, emulator=partial(CUDA.emulator, hand_off=True))


@pytest.fixture(params=_BY_NAME)
def model_backend(request, monkeypatch):
    """Each back end in turn. On the host, the ops that it lacks run on their references, which are faster."""
    backend, choose = _BY_NAME[request.param], backends.choose

    def where_it_exists(op, tensor):
        return choose(op, tensor) if backend.name in backends.FUSED_BACKENDS_OF[op] else "reference"

    if backend.emulated:
        monkeypatch.setattr(backends, "choose", where_it_exists)
    with backend.forced():
        yield backend
