"""Turning a policy into an ONNX model, through `torch.export`. What that can't capture is refused.

The weights and the random numbers are inputs of the model. So new weights need no new export, and
PyTorch draws the numbers that the eager policy would draw, which lets the two be compared exactly.
"""

import contextlib
import functools
import io
import logging
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind, OutputKind

from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.storage.errors import OptionError
from headrace.storage.extras import require
from headrace.storage.schema import Key

CHECK = "check"  # The output that is false where the policy would have raised.

_aten = torch.ops.aten
# For each random operator, less its "_like", the tensor's method that draws the same numbers.
_METHODS = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}
_METHODS |= {"normal_functional": "normal_"}
_METHODS |= {name: f"{name}_" for name in ("uniform", "random", "exponential", "bernoulli")}
_METHODS |= {name: f"{name}_" for name in ("log_normal", "cauchy", "geometric")}
_LAW_ARGUMENTS = {"low", "high", "from", "to", "mean", "std", "lambd", "p", "median", "sigma"}


@dataclass
class Export:
    """A policy for batches of one size. The dicts go by the model's names for its values.

    Attributes:
        inputs: The key of each input, and the tensor that the caller fills with it.
        weights: The policy's own tensors.
        packed: Those of its tensors that a session rearranges when it opens.
        noise: The tensors of random numbers, in the order of their draws, and what draws them.
        outputs: The key of each output, and a tensor of its shape and type.
    """

    model: bytes = b""
    inputs: dict[str, tuple[Key, Tensor]] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    packed: dict[str, Tensor] = field(default_factory=dict)
    noise: dict[str, tuple[Tensor, Callable[..., Any]]] = field(default_factory=dict)
    outputs: dict[str, tuple[Key, Tensor]] = field(default_factory=dict)


def import_onnxruntime() -> Any:
    """ONNX Runtime reports to Microsoft, unless it finds this variable when it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    for module in ("onnx", "onnxscript"):
        require(module, "onnx", "compile='onnx'")
    return require("onnxruntime", "onnx", "compile='onnx'")


def refusal(reason: str) -> OptionError:
    return OptionError(
        f"compile='onnx' can't export the policy. Leave it out, and PyTorch runs the policy as it "
        f"is. The cause: {reason}"
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter logs its own workings, and turns off the checks of `torch.distributions`."""
    log, distribution = logging.getLogger("torch.onnx"), torch.distributions.Distribution
    level, validates = log.level, distribution._validate_args
    log.setLevel(logging.CRITICAL)
    distribution.set_default_validate_args(False)
    silent = contextlib.redirect_stderr(io.StringIO())  # A failed export prints its graph.
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), silent:
            yield
    finally:
        log.setLevel(level)
        distribution.set_default_validate_args(validates)


def export(policy: TorchPolicy, inputs: dict[Key, Tensor]) -> Export:
    """Export the policy for inputs of these shapes. It changes settings of the whole process."""
    with quietly():
        result, replay = Export(), _Replay(policy, inputs, *_capture(policy, inputs))
        given = replay.given(result)
        outputs = replay.run_once(given, result)
        given |= {name: tensor for name, (tensor, _) in result.noise.items()}
        result.outputs = {f"output{n}": pair for n, pair in enumerate(outputs.items())}
        program = torch.onnx.export(
            _Function(replay.run_flat).eval(),
            (list(given.values()),),
            input_names=list(given),
            output_names=[*result.outputs, CHECK],
            optimize=False,
            verbose=False,
        )
        assert program is not None
        _simplify(program.model)
    model = program.model_proto
    for name in _pack_convolutions(model.graph, result.weights):
        result.packed[name] = result.weights.pop(name)
    result.model = model.SerializeToString()
    return result


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, argument: Any) -> Any:
        return self.function(argument)


class _Keyed(torch.nn.Module):
    """A TensorDictModule, as a module from a dict of tensors to a dict of its outputs."""

    def __init__(self, policy: TorchPolicy) -> None:
        from tensordict import TensorDict

        super().__init__()
        self.policy, self.agents = policy.module, dict(policy.interface.agents)
        self.make = TensorDict
        self.reads, self.writes = list(policy.signature.inputs), list(policy.signature.outputs)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        count = len(tensors[0])
        data = self.make(dict(zip(self.reads, tensors, strict=True)), [count])
        for name, size in self.agents.items():
            if name in data:
                data[name].batch_size = (count, size)
        data = self.policy(data)
        return [data[key] for key in self.writes]


def _capture(policy: TorchPolicy, inputs: dict[Key, Tensor]) -> tuple[Any, Any]:
    """The policy as a graph with no mutation, and the argument that it was called with.

    A strict export reads the policy's Python, so it fails where the graph would freeze a value.
    """
    module: torch.nn.Module
    if policy.is_keyed:
        module, argument = _Keyed(policy), [inputs[key] for key in policy.signature.inputs]
    else:
        module, argument = _Function(policy.module), policy.observation_of(inputs)
    # Of a call that changes Python's objects, such as a counter or a deque, the export only warns.
    warnings.filterwarnings("error", category=UserWarning, module=r"torch\._dynamo\.output_graph")
    # The one exception is tensordict's interaction type, which its modules set and put back.
    warnings.filterwarnings("ignore", r""".*: \["[^,]*\._interaction_type(\._local)?"\]$""")
    program = torch.export.export(module, (argument,), strict=True)
    if any(type(each) not in (Tensor, torch.nn.Parameter) for each in program.constants.values()):
        raise refusal("it reads a tensor's `.data`, which the export loses. Use `.detach()`.")
    # ONNX Runtime's attention gives NaN where every key is masked, and PyTorch's gives 0.
    attention = _aten.scaled_dot_product_attention.default
    table = torch.export.default_decompositions().materialize()
    flash = _aten._scaled_dot_product_flash_attention_for_cpu.default
    wanted = attention, flash, _aten.aminmax.default
    program = program.run_decompositions({op: table[op] for op in wanted if op in table})
    for output in program.graph_signature.output_specs:
        if output.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            raise refusal(
                f"each call changes its tensor {output.target}. Carry that as recurrent state, or "
                "have the learner publish it."
            )
    return program, argument


class _Replay(torch.fx.Interpreter):
    """Runs a captured graph with random numbers from outside, and with `_REPLACEMENTS`."""

    def __init__(
        self, policy: TorchPolicy, inputs: dict[Key, Tensor], program: Any, argument: Any
    ) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._policy, self._program = policy, program
        self._keys = {id(tensor): key for key, tensor in inputs.items()}
        self._leaves = program.call_spec.in_spec.flatten_up_to(((argument,), {}))

    def given(self, export: Export) -> dict[str, Tensor]:
        """The graph's own inputs, which are also noted in `export`."""
        program, leaves, given = self._program, iter(self._leaves), dict[str, Tensor]()
        for spec in program.graph_signature.input_specs:
            name = f"input{len(given)}"
            if spec.kind == InputKind.USER_INPUT:
                given[name] = next(leaves)
                export.inputs[name] = self._keys[id(given[name])], given[name]
            else:
                tensor = (program.state_dict | program.constants)[spec.target]
                tensor.data = tensor.data.contiguous()
                given[name] = export.weights[name] = tensor.detach()
        return given

    def run_once(self, given: dict[str, Tensor], export: Export) -> dict[Key, Tensor]:
        """Run on real tensors, and note in `export` which random numbers that takes."""

        def new_noise(like: Tensor, method: str, *law: Any) -> Tensor:
            noise = torch.empty(like.shape, dtype=like.dtype)
            draw = functools.partial(getattr(noise, method), *law)
            export.noise[f"noise{len(export.noise)}"] = noise, draw
            drawn: Tensor = draw(generator=torch.Generator())
            return drawn

        outputs = self._outputs(list(given.values()), new_noise)
        return {key: value.clone(memory_format=torch.contiguous_format) for key, value in outputs}

    def run_flat(self, tensors: list[Tensor]) -> list[Tensor]:
        count = len(self._program.graph_signature.input_specs)
        noise = iter(tensors[count:])
        outputs = self._outputs(tensors[:count], lambda *_: next(noise))
        return [*(value.clone() for _, value in outputs), torch.stack(self._checks).all()]

    def _outputs(
        self, given: list[Tensor], noise: Callable[..., Tensor]
    ) -> list[tuple[Key, Tensor]]:
        self._noise, self._checks = noise, [torch.ones((), dtype=torch.bool)]
        program, policy = self._program, self._policy
        specs = zip(program.graph_signature.output_specs, self.run(*given), strict=True)
        leaves = [value for spec, value in specs if spec.kind == OutputKind.USER_OUTPUT]
        returned = program.call_spec.out_spec.unflatten(leaves)
        if policy.is_keyed:
            return list(zip(policy.signature.outputs, returned, strict=True))
        return list(policy.interface.action.split(returned, "the policy").items())

    def run_node(self, node: torch.fx.Node) -> Any:
        operator: Any = node.target
        if node.op != "call_function":
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if operator is _aten._assert_async.msg:
            return self._checks.append(args[0].bool().all())
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            given = {each.name: each.default_value for each in operator._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | kwargs
            if given.get("train", True) and given.get("dropout_p") != 0 != given.get("dropout"):
                return self._draw(operator.overloadpacket.__name__, given, node.meta["val"])
        return _REPLACEMENTS.get(operator, operator)(*args, **kwargs)

    def _draw(self, name: str, given: Mapping[str, Any], like: Any) -> Any:
        """A random operator, as PyTorch computes it on a CPU from numbers that no tensor shapes."""
        if given.get("generator") is not None:
            raise refusal(f"it draws with {name} from a generator of its own.")
        if name == "normal":
            return self._noise(like, "normal_") * given["std"] + given["mean"]
        if name == "multinomial" and given["num_samples"] == 1:
            weights = given["self"]
            total = weights.sum(-1)
            self._checks.append(((weights.amin(-1) >= 0) & (total > 0) & (total < math.inf)).all())
            return (weights / self._noise(weights, "exponential_")).argmax(-1, keepdim=True)
        if name == "bernoulli" and not isinstance(given.get("p"), float):
            chances = given.get("p", given["self"])
            self._checks.append(((chances >= 0) & (chances <= 1)).all())
            drawn = self._noise(chances.expand(like.shape), "uniform_")
            return (drawn < chances).to(like.dtype)
        if method := _METHODS.get(name.removesuffix("_like")):
            law = [value for key, value in given.items() if key in _LAW_ARGUMENTS]
            return self._noise(like, method, *law)
        raise refusal(
            f"it draws with {name}. Draw with rand, randn, randint, bernoulli or one multinomial."
        )


def _divide(x: Tensor, y: Any, *, rounding_mode: str | None) -> Any:
    """The exporter divides integers as float32, which is exact only up to 2**24."""
    if rounding_mode is None or torch.result_type(x, y).is_floating_point:
        return torch.div(x, y, rounding_mode=rounding_mode)
    y = torch.as_tensor(y, dtype=torch.result_type(x, y))
    x = x.to(y.dtype)
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    return torch.floor_divide(x.abs(), y.abs()) * x.sign() * y.sign()


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """ONNX Runtime has none for booleans."""
    if x.dtype == y.dtype == torch.bool:
        return (condition & x) | (~condition & y)
    return torch.where(condition, x, y)


# What is exported in the place of a common operator that ONNX Runtime computes differently.
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    # Its tanh and sigmoid can exceed 1, and so put an action out of its bounds.
    _aten.tanh.default: lambda x: x.tanh().clamp(-1.0, 1.0),
    _aten.sigmoid.default: lambda x: (1 + (-x).exp()).reciprocal(),
    _aten._safe_softmax.default: lambda x, dim: torch.where(
        (x == -math.inf).all(dim, keepdim=True), 0, x.softmax(dim)
    ),
    _aten.div.Tensor_mode: _divide,
    _aten.where.self: _where,
    # The exporter needs their axes.
    _aten.amin.default: lambda x, dim=(), keepdim=False: x.amin(dim or [*range(x.ndim)], keepdim),
    _aten.amax.default: lambda x, dim=(), keepdim=False: x.amax(dim or [*range(x.ndim)], keepdim),
}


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
