"""Answering to `import mamba_ssm` and `import causal_conv1d`, on request."""

import multiprocessing.spawn
import sys
from typing import Any

from ssmkernels.compat import aliases, hugging_face

__all__ = ["install"]


def install() -> None:
    """Make `mamba_ssm` and `causal_conv1d` resolve to this package, and transformers use it.

    This lasts as long as the process, and holds in its `multiprocessing` workers. A second call does nothing.
    """
    if aliases.FINDER in sys.meta_path:
        return
    aliases.install()
    hugging_face.install()
    _pass_on_to_workers()


def _pass_on_to_workers() -> None:
    """A spawned worker imports the main script before it runs anything else of its parent's.

    Only the preparation data arrives earlier, so the call has to travel in that.
    """
    prepare = multiprocessing.spawn.get_preparation_data

    def prepare_with_install(name: str) -> dict[str, Any]:
        data = {**prepare(name), "ssmkernels": _InstallWhenUnpickled()}
        # A fork server asks under this name. It takes only the paths, and would import the script without us.
        if name == "ignore":
            data.pop("init_main_from_path", None)
        return data

    multiprocessing.spawn.get_preparation_data = prepare_with_install


class _InstallWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        # The worker has not been given its parent's search path yet.
        path = [str(entry) for entry in sys.path]
        return exec, (f"import sys; sys.path[:] = {path}; import {__name__}; {__name__}.install()", {})
