"""From a policy to its graphs, with the proof that they do what it does.

The policy is traced twice, on real observations, the second time with other weights. Both calls
must take the same steps, and the graph must give the results of both.
"""

import contextlib
import functools
import logging
import threading
import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.actors.options import Context, PolicyRecipe
from headrace.actors.policy import onnx
from headrace.actors.policy.onnx import python_state, refusal
from headrace.actors.policy.onnx.graph import CHECKS, Exported, Graph
from headrace.actors.policy.onnx.session import Session
from headrace.actors.policy.onnx.trace import Ref, Trace, tracing
from headrace.actors.policy.spec import Interface, Signature
from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.storage.errors import HeadraceError, OptionError, key_name
from headrace.storage.schema import IS_INIT, Array, Arrays
from headrace.storage.tensors import field_of, to_array, to_tensor

_AGREEING = 0.98  # The share of rows that must agree. A near tie may fall the other way.
_NUDGE = 0.01  # How far the second trace's weights are from the first's.
_exporting = threading.Lock()  # PyTorch's exporter changes settings of the whole process.


def export(
    recipe: PolicyRecipe, context: Context, interface: Interface, sizes: Collection[int]
) -> Signature:
    """The policy's signature, with graphs for batches of these sizes."""
    with _exporting, torch.no_grad():
        policy = TorchPolicy(recipe, context)
        policy.probe(interface)
        graphs = [_graph(policy, size) for size in sorted(sizes)]
    used = {name for graph in graphs for name in (graph.weights | graph.packed).values()}
    weights = {name: array for name, array in _copies(policy).items() if name in used}
    threads = 1 if recipe.shares_process else torch.get_num_threads()
    return replace(policy.signature, exported=Exported(graphs, weights, threads))


def _graph(policy: TorchPolicy, size: int) -> Graph:
    try:
        with tracing(as_compiler=False):
            first, second = _two_traces(policy, size)
    except OptionError as refused:
        try:
            with tracing(as_compiler=True):
                first, second = _two_traces(policy, size)
        except OptionError:
            raise refused from refused.__cause__
    try:
        graph = _convert(first)
        for trace in (first, second):
            _compare(graph, trace, policy.signature)
    except HeadraceError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        said = str(cause).strip().removesuffix(".")
        raise refusal(f"ONNX can't express or run it: {said:.600}.") from error
    return graph


def _two_traces(policy: TorchPolicy, size: int) -> tuple[Trace, Trace]:
    inputs = {key: np.resize(a, (size, *a.shape[1:])) for key, a in policy.example.items()}
    first, weights = _trace(policy, inputs, None), _copies(policy)
    before = python_state.snapshot(policy.module)

    inputs = {key: np.roll(array, 1, 0) for key, array in inputs.items()}
    for key in policy.signature.state:  # As a step later.
        inputs[key] = to_array(first.values[first.outputs["next", *key].place]).copy()
    if IS_INIT in inputs:
        inputs[IS_INIT][::2] = False
    policy.load({name: _nudged(array) for name, array in weights.items()})
    try:
        second = _trace(policy, inputs, first)
    finally:
        policy.load(weights)

    after = python_state.snapshot(policy.module)
    if changed := [name for name, value in before.items() if after.get(name, value) != value]:
        raise refusal(
            f"each call changes the state of `{changed[0]}`, which is in Python. Draw random "
            "numbers with torch, and keep a schedule in a buffer that the learner publishes."
        )
    if repr(first.steps) != repr(second.steps) or _constants(first) != _constants(second):
        raise refusal(
            "two calls of it took different steps, or with different constants. It depends on "
            "more than its inputs, its state dict and torch's random numbers."
        )
    return first, second


def _trace(policy: TorchPolicy, inputs: Arrays, earlier: Trace | None) -> Trace:
    fields, trace = policy.signature.inputs, Trace(_weights(policy), earlier)
    tensors = {key: to_tensor(inputs[key].copy(), field) for key, field in fields.items()}

    def outputs(tensors: Any) -> dict[Any, Any]:
        given = policy.call(tensors)
        return {key: given[key] for key in policy.signature.outputs}

    try:
        trace.run(outputs, tensors)
    except HeadraceError:
        raise
    except Exception as error:
        raise refusal(f"it raised {error!r:.600} while it was traced.") from error
    return trace


def _weights(policy: TorchPolicy) -> dict[str, Tensor]:
    state = policy.module.state_dict() if policy.signature.weights else {}
    return {name: state[name] for name in policy.signature.weights}


def _copies(policy: TorchPolicy) -> dict[str, Array]:
    return {name: to_array(tensor).copy() for name, tensor in _weights(policy).items()}


def _nudged(weight: Array) -> Array:
    """Toward numbers between 0 and 1, so that a variance or a probability stays one."""
    if weight.dtype.kind != "f":
        return weight
    target = np.random.default_rng(0).random(weight.shape)
    return np.asarray(weight * (1 - _NUDGE) + target * _NUDGE, weight.dtype)


def _constants(trace: Trace) -> list[bytes]:
    return [to_array(tensor).tobytes() for tensor in trace.constants()]


def _name(ref: Ref) -> str:
    return f"value{ref.place}"


class _Replay(torch.nn.Module):
    """It holds the trace in a function, where the exporter doesn't look for weights."""

    def __init__(self, trace: Trace, refs: list[Ref]) -> None:
        super().__init__()
        self._replay = functools.partial(_replay, trace, refs)

    def forward(self, given: list[Tensor]) -> list[Tensor]:
        return self._replay(given)


def _replay(trace: Trace, refs: list[Ref], given: list[Tensor]) -> list[Tensor]:
    values = trace.replay(dict(zip(refs, given, strict=True)))
    checks = [torch.stack([values[ref] for ref, _ in trace.checks])] if trace.checks else []
    return [*(values[ref] for ref in trace.outputs.values()), *checks]


def _convert(trace: Trace) -> Graph:
    refs = [*trace.inputs.values(), *trace.weights, *trace.laws]
    outputs = {
        _name(ref): (key, field_of(key, trace.values[ref.place], 0))
        for key, ref in trace.outputs.items()
    }
    onnx.without_telemetry()
    with quietly():
        program = torch.onnx.export(
            _Replay(trace, refs).eval(),
            ([trace.given[ref] for ref in refs],),
            input_names=list(map(_name, refs)),
            output_names=[*outputs, *([CHECKS] if trace.checks else [])],
            optimize=False,
            verbose=False,
        )
        assert program is not None
        _simplify(program.model)
    model = program.model_proto
    weights = {_name(ref): name for ref, name in trace.weights.items()}
    packed = {name: weights.pop(name) for name in _pack_convolutions(model.graph, weights)}
    return Graph(
        model.SerializeToString(),
        len(trace.given[refs[0]]),
        {_name(ref): key for key, ref in trace.inputs.items()},
        weights,
        packed,
        {_name(ref): (law, field_of((), trace.given[ref], 0)) for ref, law in trace.laws.items()},
        outputs,
        [where for _, where in trace.checks],
    )


def _simplify(model: Any) -> None:
    """The exact part of the exporter's optimizer. The rest would take `x + 1e-8` for `x`."""
    from onnxscript import optimizer

    optimizer.inline(model)
    optimizer.fold_constants(model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(model)


def _pack_convolutions(graph: Any, weights: Collection[str]) -> list[str]:
    """Make the weights of convolutions constants, whose values each session is given.

    ONNX Runtime then lays them out for kernels that are twice as fast. They are few, so a new
    session is cheap. Other layers gain little from being constant, and would make it dear.
    """
    convolved = {name for node in graph.node if node.op_type == "Conv" for name in node.input[1:]}
    packed = [value for value in graph.input if value.name in convolved and value.name in weights]
    names = [value.name for value in packed]
    for value in packed:
        kind = value.type.tensor_type
        sizes = [axis.dim_value for axis in kind.shape.dim]
        constant = graph.initializer.add(name=value.name, data_type=kind.elem_type, dims=sizes)
        constant.data_location = constant.EXTERNAL
        constant.external_data.add(key="location", value="memory")
        graph.input.remove(value)
    return names


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own workings, and of libraries that no policy here uses."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def _compare(graph: Graph, trace: Trace, signature: Signature) -> None:
    weights = {name: to_array(trace.given[ref]).copy() for ref, name in trace.weights.items()}
    session = Session(graph, signature.inputs, weights, threads=1)
    for key, ref in trace.inputs.items():
        session.inputs[key][...] = to_array(trace.given[ref])
    for ref in trace.laws:
        session.noise[_name(ref)][...] = to_array(trace.given[ref])
    session.run()
    for key, ref in trace.outputs.items():
        wanted, got = to_array(trace.values[ref.place]), session.outputs[key]
        rounds = wanted.dtype.kind == "f"
        close = np.isclose(got, wanted, 1e-2, 1e-3, equal_nan=True) if rounds else got == wanted
        if close.reshape(graph.size, -1).all(1).mean() < _AGREEING:
            raise refusal(
                f"its export gives {got[~close][0]} for {key_name(key)} where the policy gives "
                f"{wanted[~close][0]}."
            )
