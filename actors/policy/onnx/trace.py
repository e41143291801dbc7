"""One real call of the policy, written down as the operators that it ran.

Invariant: replaying a trace on other inputs, weights and noise does what the policy would have
done. So the call is refused as soon as a value that varies reaches Python, which could branch on
it, or as soon as it leaves anything behind for the next call. This file is where PyTorch's private
dispatch mode and operator schemas are used.
"""

import contextlib
import dis
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace.actors.policy.onnx import refusal
from headrace.actors.policy.onnx.draws import DRAWS
from headrace.actors.policy.onnx.graph import Law
from headrace.actors.policy.onnx.stand_ins import STAND_INS
from headrace.storage.errors import OptionError

_aten = torch.ops.aten
_OVERWRITING = (_aten.copy_, _aten.fill_, _aten.zero_)
_TO_PYTHON = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)
_KEEPS_STATE = (
    "it keeps a tensor from one call to the next, {}. Carry it as recurrent state, or have the "
    "learner publish it."
)


@dataclass(frozen=True)
class Ref:
    """A tensor, by its place among a trace's `values`."""

    place: int


class Step(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Ref]


class Trace(TorchDispatchMode):
    """`run` it once. `earlier` is the trace of the call before, if there was one.

    Attributes:
        given: The tensors that no step made, as they were at first.
        weights: Those of them that are weights, with their names.
        laws: Those that are noise. The rest are inputs or constants.
        checks: The conditions under which the policy doesn't raise, and where they stand.
    """

    def __init__(self, weights: dict[str, Tensor], earlier: "Trace | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.values: list[Tensor] = []  # Holding them keeps their ids and addresses from reuse.
        self.steps: list[Step] = []
        self.given: dict[Ref, Tensor] = {}
        self.weights: dict[Ref, str] = {}
        self.laws: dict[Ref, Law] = {}
        self.checks: list[tuple[Ref, str]] = []
        self._refs: dict[int, Ref] = {}
        self._names = {_layout(tensor): name for name, tensor in weights.items()}
        self._earlier, self._generator = earlier, np.random.default_rng(earlier is None)
        self._paused = False
        # Memory, by address: whose values vary, that this call made, that it read, and overwrote.
        self._varying = {_memory(tensor) for tensor in weights.values()}
        self._own, self._read, self._overwritten = set[int](), set[int](), set[int]()

    def run(self, policy: Callable[[Any], dict[Any, Any]], inputs: dict[Any, Tensor]) -> None:
        self.inputs = {key: self._take(tensor) for key, tensor in inputs.items()}
        with _Escapes(self), self:
            outputs = {key: torch.as_tensor(v).clone() for key, v in policy(inputs).items()}
        self.outputs = {key: self._ref(tensor) for key, tensor in outputs.items()}

    def constants(self) -> Iterator[Tensor]:
        for ref, tensor in self.given.items():
            varies = ref in self.weights or ref in self.laws or ref in self.inputs.values()
            if not varies and _memory(self.values[ref.place]) not in self._overwritten:
                yield tensor

    def varies(self, values: Any) -> bool:
        return any(_memory(tensor) in self._varying for tensor in _tensors(values))

    def noise(self, law: Law, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        drawn = getattr(self._generator, law)(tuple(shape), str(dtype).removeprefix("torch."))
        self._paused = True
        tensor = torch.from_numpy(drawn)
        self.laws[self._take(tensor)], self._paused = law, False
        return tensor

    def check(self, condition: Tensor) -> None:
        self.checks.append((self._ref(condition.all()), _where()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        declared = func._schema.arguments
        given = {each.name: each.default_value for each in declared}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p") != 0:
            return self._draw(func, given, func(*args, **kwargs))
        if torch.Tag.data_dependent_output in func.tags:
            return self._to_python(func, args)
        if torch.Tag.dynamic_output_shape in func.tags and self.varies(_shapers(func, args)):
            raise refusal(
                f"the shape of a tensor depends on its values, {_where()}. Use torch.where in "
                "place of selecting by a mask."
            )
        if func is _aten.lift_fresh.default:  # As from torch.tensor.
            self._own.add(_memory(args[0]))
        written = [given[a.name] for a in declared if a.alias_info and a.alias_info.is_write]
        refs: tuple[Any, Any] = tree_map_only(Tensor, self._ref, (args, kwargs))
        self._note_access(func, _tensors((args, kwargs)), _tensors(written))
        result = func(*args, **kwargs)
        self.steps.append(Step(func, *refs, [self._add(tensor) for tensor in _tensors(result)]))
        made = set(map(_memory, _tensors(result)))
        self._own |= made - set(map(_memory, _tensors((args, kwargs))))
        if self.varies((args, kwargs)):
            self._varying |= made - {0}
        return result

    def _draw(self, func: Any, given: dict[str, Any], drawn: Any) -> Tensor:
        """Put arithmetic on noise in the place of what `func` has `drawn`."""
        name = func.overloadpacket.__name__.strip("_")
        with self:
            value = DRAWS[name](self, drawn.shape, given) if name in DRAWS else None
            if value is None:
                raise refusal(f"it draws with {name}, {_where()}. Draw with rand or randn.")
            in_place = any(drawn is each for each in given.values())
            result: Tensor = drawn.copy_(value) if in_place else value.to(drawn.dtype)
        return result

    def _to_python(self, func: Any, args: tuple[Any, ...]) -> Any:
        value = func(*args)
        if self.varies(args):
            if not (len(args) == 1 and args[0].dtype == torch.bool and _only_raises()):
                raise _escape()
            with self:
                self.check(args[0] if value else ~args[0])
        return value

    def _note_access(self, func: Any, used: list[Tensor], written: list[Tensor]) -> None:
        """Memory that outlives the call may be overwritten, unless what it held was used."""
        overwrites = func.overloadpacket in _OVERWRITING
        if not func.is_view:
            self._read.update(map(_memory, used[overwrites:]))
        for memory in set(map(_memory, written)) - self._own - self._overwritten:
            if memory in self._read:
                raise refusal(_KEEPS_STATE.format(_where()))
            self._overwritten.add(memory)

    def _ref(self, tensor: Tensor) -> Ref:
        if ref := self._refs.get(id(tensor)):
            return ref
        if self._earlier and _memory(tensor) in self._earlier._own & self._earlier._varying:
            raise refusal(_KEEPS_STATE.format(_where()))
        name = self._names.get(_layout(tensor))
        if name is None and self.varies(tensor):
            raise refusal(
                f"it uses a view of a weight or an input that was made out of sight, {_where()}. "
                "Index the tensor itself in forward."
            )
        ref = self._add_given(tensor)
        if name is not None:
            self.weights[ref] = name
        return ref

    def _take(self, tensor: Tensor) -> Ref:
        """A new tensor that is another in each call."""
        self._own.add(_memory(tensor))
        self._varying.add(_memory(tensor))
        return self._add_given(tensor)

    def _add_given(self, tensor: Tensor) -> Ref:
        paused, self._paused = self._paused, True
        self.given[ref := self._add(tensor)], self._paused = tensor.detach().clone(), paused
        return ref

    def _add(self, tensor: Tensor) -> Ref:
        self._refs[id(tensor)] = ref = Ref(len(self.values))
        self.values.append(tensor)
        return ref

    def replay(self, given: dict[Ref, Tensor]) -> dict[Ref, Tensor]:
        """Run the steps again, with `given` in the place of those tensors."""
        values = {ref: tensor.clone() for ref, tensor in (self.given | given).items()}
        for operator, args, kwargs, refs in self.steps:
            args, kwargs = tree_map_only(Ref, values.__getitem__, (args, kwargs))
            results = STAND_INS.get(operator, operator)(*args, **kwargs)
            values.update(zip(refs, _tensors(results), strict=True))
        return values


@contextlib.contextmanager
def tracing(*, as_compiler: bool) -> Iterator[None]:
    """Settings of the whole process. With oneDNN, an LSTM is one operator that ONNX doesn't know.

    TorchRL leaves out many of its branches on values if it believes that it is being compiled.
    """
    fused, compiling = torch.backends.mkldnn.enabled, torch.compiler._is_compiling_flag
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    torch.compiler._is_compiling_flag = as_compiler
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled, torch.compiler._is_compiling_flag = fused, compiling


class _Escapes(TorchFunctionMode):
    """Sees the ways to a tensor's values that pass by the dispatcher."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and self._trace.varies(args[0]):
            listed = func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor)
            if func in _TO_PYTHON or listed:
                raise _escape()
            if func is Tensor.item and args[0].is_floating_point():
                return args[0].reshape(()).clone()  # In arithmetic, it does as well as its number.
            classes = kwargs.get("num_classes", args[-1])
            if func is torch.nn.functional.one_hot and isinstance(classes, int) and classes > 0:
                return (args[0].unsqueeze(-1) == torch.arange(classes)).long()
        return func(*args, **kwargs)


def _escape() -> OptionError:
    return refusal(
        f"Python reads the value of a tensor, {_where()}, and the export would keep what it is "
        "now. Stay with tensors, and use torch.where in place of `if`."
    )


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _shapers(func: Any, args: tuple[Any, ...]) -> Any:
    """The arguments whose values decide the shape of the result."""
    if func is _aten.index.Tensor:
        return [index for index in _tensors(args[1]) if index.dtype in (torch.bool, torch.uint8)]
    return args


def _caller() -> FrameType:
    """The innermost frame of the policy's own. Those of PyTorch's plumbing are passed over."""
    plumbing = (os.path.dirname(__file__), os.path.dirname(torch.__file__) + os.sep)
    return next(
        frame
        for frame, _ in traceback.walk_stack(sys._getframe())
        if (code := frame.f_code).co_name != "__torch_function__"
        and ("distributions" in code.co_filename or not code.co_filename.startswith(plumbing))
    )


def _where() -> str:
    frame = _caller()
    path, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(path, number).strip()
    return f"at {path}:{number} in {frame.f_code.co_qualname}" + (f" (`{line}`)" if line else "")


def _only_raises() -> bool:
    """Whether the test that is running leads straight to a `raise`, as that of an `assert` does.

    It reads the bytecode, as a policy that was pickled has no source.
    """
    frame = _caller()
    ahead = [op.opname for op in dis.get_instructions(frame.f_code) if op.offset >= frame.f_lasti]
    turns = [name for name in ahead if name.startswith(("RAISE", "RETURN")) or "JUMP" in name]
    is_test = ahead[0] == "TO_BOOL" or "JUMP" in ahead[0]
    return is_test and turns[0].startswith("POP_JUMP") and turns[1] == "RAISE_VARARGS"
