"""One call of an op, with seeded inputs, and the ways to list such calls for a test."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch

from tests.contract.description import Argument, Op
from tests.contract.descriptions import OPS

BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
# The dtype of the main input, and those that the other real arguments take in turn.
PRECISIONS = {
    "float32": (FLOAT32, [FLOAT32]),
    "bfloat16": (BFLOAT16, [FLOAT32]),
    "float16": (FLOAT16, [FLOAT32]),
    "all_bfloat16": (BFLOAT16, [BFLOAT16]),
    "all_float16": (FLOAT16, [FLOAT16]),
    "mixed_halves": (FLOAT16, [BFLOAT16, FLOAT32, FLOAT16]),
    "half_parameters": (FLOAT32, [BFLOAT16, FLOAT16]),
}


def _draw_seq_idx(shape):
    """About four sequences in each row. Their numbers recur, because only a change may matter."""
    return (torch.rand(shape) * shape[1] < 3).cumsum(1) % 3


@dataclass(frozen=True)
class Case:
    op: Op
    variant_name: str
    states: bool = False  # Whether it takes an initial state and returns the last.
    packed: bool = False  # Whether it takes seq_idx.
    precision: str = "float32"
    regime: str | None = None
    changed_sizes: tuple[tuple[str, int], ...] = ()
    seed: int = 0

    def __str__(self):
        words = [self.op.name, self.variant_name, self.states and "states", self.packed and "packed"]
        words += [self.regime, self.precision != "float32" and self.precision]
        return "-".join([*filter(None, words), *(f"{axis}{size}" for axis, size in self.changed_sizes)])

    def resized(self, **sizes):
        return replace(self, changed_sizes=tuple((dict(self.changed_sizes) | sizes).items()))

    def widened(self, width):
        return self.resized(**{self.op.width_axis: width})

    @property
    def variant(self):
        return self.op.variants[self.variant_name]

    @property
    def sizes(self):
        return {**self.op.sizes, **dict(self.changed_sizes)}

    @property
    def arguments(self):
        arguments = dict(self.variant.arguments)
        if self.states:
            arguments["initial_state"] = self.variant.state
        if self.packed:
            arguments["seq_idx"] = Argument(("batch", "length"), _draw_seq_idx)
        return arguments

    @property
    def main_input(self):
        return next(iter(self.variant.arguments))

    def axes(self, name):
        """The axes of an argument, an output, or the gradient "d_<argument>"."""
        if name == "out":
            return self.variant.out_axes
        if name == "last_state":
            return self.variant.state.axes
        return self.arguments[name.removeprefix("d_")].axes

    def dim(self, name, axis):
        """Where `axis` is in the tensor `name`, or None."""
        return self.axes(name).index(axis) if axis in self.axes(name) else None

    def shape(self, name):
        return torch.Size(self.sizes.get(axis, axis) for axis in self.axes(name))

    def draw(self):
        """The arguments in single precision on the CPU, the same every time."""
        draws = self.op.regimes[self.regime] if self.regime else {}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return {
                name: draws.get(name, argument.draw)(self.shape(name))
                for name, argument in self.arguments.items()
            }

    def cast(self, tensors, device="cpu"):
        """Drawn arguments in this case's dtypes."""
        main, others = PRECISIONS[self.precision]
        dtypes = itertools.chain([main], itertools.cycle(others))
        return {
            name: tensor.to(device, next(dtypes) if tensor.is_floating_point() else tensor.dtype)
            for name, tensor in tensors.items()
        }

    def inputs(self, backend, drawn=None):
        """The arguments as `backend` takes them. Skips the test if they are too large for it."""
        sizes = self.sizes
        largest = max(self.shape(name).numel() for name in self.arguments)
        backend.skip_unless_affordable(sizes["batch"] * sizes["length"], largest)
        return self.cast(drawn or self.draw(), backend.device)

    def bind(self):
        """The op as a function from keyword tensors to named outputs, plain enough for torch.compile."""
        function = self.variant.function or self.op.function
        options, states, spellings = dict(self.variant.options), self.states, dict(self.op.spellings)
        if states:
            options[self.op.spell("return_last_state")] = True

        def call(**tensors):
            tensors = {spellings.get(name, name): tensor for name, tensor in tensors.items()}
            if not states:
                return {"out": function(**tensors, **options)}
            out, last_state = function(**tensors, **options)
            return {"out": out, "last_state": last_state}

        return call


def _cases(names_of, states=False, packed=False, **settings):
    """States and seq_idx are given only to the variants that take them."""
    return [
        Case(
            op, name, states and op.variants[name].state is not None, packed and op.takes_seq_idx, **settings
        )
        for op in OPS
        for name in names_of(op)
    ]


def all_cases(**settings):
    return _cases(lambda op: op.variants, **settings)


def core_cases(**settings):
    return _cases(lambda op: op.core_variants, **settings)


def main_cases(states=True, packed=True, **settings):
    """One case for each op, by default with every optional argument."""
    return _cases(lambda op: op.core_variants[:1], states, packed, **settings)


def cases_for_each_axis(**settings):
    """Pairs of a case and a named axis: every axis of every op, in the first variant that has it."""
    found = {}
    for case in main_cases(**settings) + all_cases(**settings):
        for name in case.arguments:
            for axis in case.axes(name):
                if isinstance(axis, str):
                    found.setdefault((case.op, axis), (case, axis))
    return list(found.values())


def over(cases):
    """Run a test for each of `cases`, as its argument `case`."""
    return pytest.mark.parametrize("case", list(dict.fromkeys(cases)), ids=str)
