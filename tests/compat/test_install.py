"""The names that `install()` provides, those that it does not, and the command."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import multiprocessing.spawn
import pickle
import re
import sys
from types import ModuleType

import pytest
import torch

import bench.upstream
import ssmkernels
from ssmkernels.compat import __main__ as command
from ssmkernels.compat import aliases
from tests.compat.running import ROOT, python

NAMES = [(module, value.__name__) for module, values in aliases.MODULES.items() for value in values]


@pytest.fixture
def clean_imports(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    for name in aliases.MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def installed(clean_imports):
    aliases.install()
    return importlib.import_module("mamba_ssm")


def test_nothing_is_claimed_without_a_request():
    assert aliases.FINDER not in sys.meta_path
    assert not sys.modules.keys() & aliases.MODULES.keys()


def test_usual_imports(installed):
    import causal_conv1d
    from mamba_ssm import Mamba, __version__
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    assert (Mamba, selective_scan_fn) == (ssmkernels.nn.Mamba, ssmkernels.selective_scan_fn)
    assert causal_conv1d.causal_conv1d_fn is ssmkernels.causal_conv1d_fn
    assert installed.utils.generation.InferenceParams is ssmkernels.nn.InferenceParams
    assert re.match(r"\d+\.\d+", __version__) and re.match(r"\d+\.\d+", causal_conv1d.__version__)
    assert importlib.util.find_spec("mamba_ssm") is not None


def test_probes_answer_as_for_an_installed_package(installed):
    from mamba_ssm.modules.mamba_simple import RMSNorm

    assert RMSNorm is installed.ops.triton.layer_norm.RMSNorm
    assert importlib.util.find_spec("mamba_ssm.modules.mamba2") is None
    assert "ssmkernels" in installed.__file__
    for name in "mamba_ssm", "Mamba-SSM":
        assert importlib.metadata.version(name) == installed.__version__
    assert importlib.metadata.version("causal-conv1d") == sys.modules["causal_conv1d"].__version__
    assert importlib.metadata.version("pytest") == pytest.__version__
    assert all(
        release.metadata.get("Summary") != "Provided by ssmkernels"
        for release in importlib.metadata.distributions()
    )


def parameters(function):
    return [
        (p.name, p.default)
        for p in inspect.signature(function).parameters.values()
        if p.kind != p.KEYWORD_ONLY
    ]


def test_signatures_are_upstreams(upstream, installed):
    upstream()
    # Upstream's root and its utils.generation import transformers.
    for module, name in NAMES:
        if module not in ("mamba_ssm", "mamba_ssm.utils.generation"):
            ours, theirs = getattr(sys.modules[module], name), getattr(bench.upstream.module(module), name)
            assert ours is not theirs
            assert parameters(ours) == parameters(theirs), name
            if inspect.isclass(ours):
                assert parameters(ours.forward) == parameters(theirs.forward), name


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("from mamba_ssm import Mamba2", "mamba_ssm.Mamba2"),
        ("import mamba_ssm.modules.mamba2", "mamba_ssm.modules.mamba2"),
        ("from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel", "mamba_ssm.models"),
        ("from mamba_ssm.utils.generation import GenerationMixin", "generation.GenerationMixin"),
        ("from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states", "conv1d_varlen"),
    ],
)
def test_a_missing_import_says_so(installed, statement, name):
    with pytest.raises(ImportError, match=f"ssmkernels .* does not provide .*{name}"):
        exec(statement, {})


def test_a_missing_attribute_says_so(installed):
    assert not hasattr(installed, "Mamba2")
    with pytest.raises(AttributeError, match=r"does not provide mamba_ssm\.Mamba2"):
        _ = installed.Mamba2


def test_the_guide_lists_every_name():
    guide = (ROOT / "docs/from-mamba-ssm.md").read_text()
    assert [name for pair in NAMES for name in pair if f"`{name}`" not in guide] == []


def test_it_shadows_a_package_on_disk(clean_imports, tmp_path, monkeypatch):
    (tmp_path / "mamba_ssm").mkdir()
    (tmp_path / "mamba_ssm/__init__.py").write_text("raise ImportError('no CUDA kernels')")
    monkeypatch.syspath_prepend(tmp_path)
    aliases.install()
    assert importlib.import_module("mamba_ssm").Mamba is ssmkernels.nn.Mamba


def test_it_replaces_an_imported_package_and_warns(clean_imports):
    sys.modules.update({name: ModuleType(name) for name in ("mamba_ssm", "mamba_ssm.models")})
    with pytest.warns(UserWarning, match="mamba_ssm had been imported before"):
        aliases.install()
    assert importlib.import_module("mamba_ssm").Mamba is ssmkernels.nn.Mamba
    assert "mamba_ssm.models" not in sys.modules


def test_every_name_pickles_without_the_aliases():
    for values in aliases.MODULES.values():
        assert pickle.loads(pickle.dumps(values)) == values


def test_a_layer_that_upstream_pickled_loads_as_ours(upstream, installed):
    theirs = upstream().Mamba(8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(installed.modules.mamba_simple, "Mamba", type(theirs))
        pickled = pickle.dumps(theirs)
    ours, x = pickle.loads(pickled), torch.randn(2, 5, 8)
    assert type(ours) is ssmkernels.nn.Mamba
    torch.testing.assert_close(ours(x), theirs(x))


SCRIPT = """
import atexit, multiprocessing, pickle, sys
import torch, neighbour
from mamba_ssm import Mamba

def work(layer):
    print("worker", type(layer) is Mamba, tuple(layer(torch.ones(1, 3, 4)).shape), flush=True)

if __name__ == "__main__":
    import ssmkernels
    finders = list(sys.meta_path)
    ssmkernels.compat.install()
    print(sys.argv[1:], finders == sys.meta_path, "transformers" in sys.modules, flush=True)
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(Mamba(4),))
    worker.start()
    worker.join()
    atexit.register(lambda: print(pickle.loads(pickle.dumps(work)) is work, sys.argv[0]))
    sys.exit(7 + worker.exitcode)
"""


@pytest.mark.parametrize("as_module", [False, True], ids=["script", "module"])
def test_an_unchanged_program_with_a_spawned_worker(tmp_path, as_module):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    target, cwd = (
        (["-m", "train"], tmp_path) if as_module else ([f"{tmp_path.name}/train.py"], tmp_path.parent)
    )
    child = python("-m", "ssmkernels.compat", *target, "--help", "-m", cwd=cwd, status=7)
    name = tmp_path / "train.py" if as_module else target[0]
    assert child.stdout.splitlines() == [
        "['--help', '-m'] True False",
        "worker True (1, 3, 4)",
        f"True {name}",
    ]


def test_a_fork_server_leaves_the_script_to_its_workers(monkeypatch):
    """In Python 3.14, the server imports the script if it is told the path."""
    monkeypatch.setattr(
        multiprocessing.spawn, "get_preparation_data", lambda _: {"init_main_from_path": "a.py"}
    )
    ssmkernels.compat._pass_on_to_workers()
    assert "init_main_from_path" not in multiprocessing.spawn.get_preparation_data("ignore")
    assert multiprocessing.spawn.get_preparation_data("Process-1")["init_main_from_path"] == "a.py"


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(command, "install", lambda: None)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name in "argv", "path":
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))


def test_the_command_runs_a_folder(in_this_process, tmp_path):
    (tmp_path / "__main__.py").write_text("import sys; sys.exit((__name__, sys.argv, sys.path[0]))")
    with pytest.raises(SystemExit) as stop:
        command.main([str(tmp_path), "-x"])
    assert stop.value.args == ("__main__", [str(tmp_path), "-x"], str(tmp_path))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["-m"], "usage"),
        (["--fast"], "usage"),
        (["absent.py"], "'absent.py' does not exist"),
        (["-m", "absent"], "No module named absent"),
    ],
)
def test_the_command_refuses(arguments, message, in_this_process):
    with pytest.raises(SystemExit, match=message):
        command.main(arguments)
