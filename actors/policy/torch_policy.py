"""Running a user's policy on batches of arrays, with the weights that were last published."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from headrace.actors import randomness
from headrace.actors.envs.spaces import ENV_INDEX, Interface, Shape, exact
from headrace.actors.options import Context, PolicyRecipe, call, wants_context
from headrace.actors.policy import attributes
from headrace.actors.policy.action_source import ActionSource, Result
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.state_dict import as_tensors, weights_of
from headrace.actors.policy.weights import ATTRIBUTES, VERSION, PlainAttributes, WeightStore
from headrace.storage.columns import cuda
from headrace.storage.errors import MissingKeyError, OptionError, SchemaError, key_name, missing_key
from headrace.storage.schema import (
    ACTION,
    DONE,
    LENGTH,
    OBSERVATION,
    POLICY_VERSION,
    TRAJ_IDS,
    Array,
    Arrays,
    Field,
    Key,
    Schema,
    as_key,
    schema_of,
    under,
)
from headrace.storage.tensors import field_of, to_array, to_tensor

_POLICY = "The policy"
_DERIVED = (DONE, TRAJ_IDS, POLICY_VERSION, ("next", *OBSERVATION))

# What `torch.no_grad` calls. The scope itself costs a small policy several percent.
_set_grad_enabled = torch._C._set_grad_enabled


def make_policy(recipe: PolicyRecipe, context: Context, interface: Interface) -> "TorchPolicy":
    """An actor's own copy of the policy, tried on the first observations of its envs."""
    if recipe.acting.compile == "onnx":
        from headrace.actors.policy.onnx_policy import OnnxPolicy  # It builds on this module.

        return OnnxPolicy(recipe, context, interface)
    return TorchPolicy(recipe, context, interface)


class TorchPolicy(ActionSource):
    """A private copy of the policy, which answers each request at once.

    Attributes:
        module: The user's module or function.
        device: Where it runs.
        scope: Where its random numbers come from.
        store: Where it finds new weights. With None, it keeps those that `load` gave it.
        example: Inputs for one call.
    """

    def __init__(self, recipe: PolicyRecipe, context: Context, interface: Interface) -> None:
        self.interface, self.version = interface, -1
        self.store: WeightStore | None = None
        self._acting = recipe.acting
        self.device = cuda.resolve(recipe.acting.device, "Acting.device")
        seeded = functools.partial(
            randomness.seeded, device=self.device, shares_process=recipe.shares_process
        )
        # Weights are made with the same draws in every actor, so that version 0 is one policy.
        self.scope = seeded(recipe.seed)
        self.module = recipe.copier()
        if recipe.is_factory:
            with self.scope(), torch.no_grad():
                self.module = call(self.module, context)
        if not callable(self.module):
            raise OptionError(f"policy_factory returned {self.module!r:.80}, which isn't callable.")
        if isinstance(self.module, torch.nn.Module):
            module = self.module.to(self.device)
            self.module = module.train() if recipe.acting.training else module.eval()
        self._forward = self.module
        if (options := recipe.acting.compile) and options != "onnx":
            self._forward = torch.compile(self.module, **({} if options is True else options))
        self.is_keyed = hasattr(self.module, "in_keys") and hasattr(self.module, "out_keys")
        _explore(recipe.acting.exploration)
        self._staging = cuda.Staging(self.device) if self.device.type == "cuda" else None
        self._bare_action: tuple[int, ...] | None = None  # Its shape.
        early, before = weights_of(self.module), attributes.texts_of(self.module)
        self._probe(interface)
        self.signature.weights = weights_of(self.module)  # Lazy modules have them only now.
        # What a call changes is the policy's own, and so is what may differ between actors.
        differs = recipe.is_factory and wants_context(recipe.copier())
        if not differs:
            kept = dict(before.items() & attributes.texts_of(self.module).items())
            frozen = recipe.acting.compile == "onnx"
            self.signature.weights.attributes = PlainAttributes(kept, self._reads, not frozen)
        if not recipe.is_factory and (late := self.signature.weights.keys() - early.keys()):
            made = self.module.state_dict()
            self.signature.late_weights = {name: to_array(made[name]).copy() for name in late}
        self.scope = seeded(context.seed)

    def _probe(self, interface: Interface) -> None:
        """Call the policy on first observations, to learn what it reads and writes."""
        count = len(next(iter(interface.example.values())))
        variable = self._variable = interface.observation.variable
        self._lengths = [LENGTH + key for key in variable if interface.observation.schema[key].item]
        if variable and self._acting.compile == "onnx":
            raise OptionError(
                f"compile='onnx' needs inputs of a fixed size, which {key_name(variable[0])} "
                "doesn't have. Leave it out, or wrap the env to encode that key."
            )
        inputs, state, previous = dict(interface.observation.schema), {}, {}
        if self.is_keyed:
            inputs = self._wanted(interface)
            # An env may declare the policy's state, with its first value, as TorchRL's primers do.
            state = {k: interface.example[k][0] for k in inputs if self._is_primed(k)}
            previous = {k: source for k, (source, _) in interface.previous().items() if k in inputs}
            for key, value in self._initial_state().items():
                inputs[key], state[key] = field_of(key, value, 0), to_array(value)
        elif self._acting.initial_state:
            raise OptionError("initial_state needs a policy that is a TensorDictModule.")
        super().__init__(Signature(inputs, dict(interface.action.unrounded), state, previous))
        self.signature.spaces = interface.observation.schema | interface.action.schema
        example = {key: np.zeros((count, *f.shape), f.numpy) for key, f in inputs.items()}
        example |= {key: array.copy() for key, array in interface.example.items() if key in inputs}
        if self.is_keyed:
            self._discover(example, count)
        elif interface.observation.plain and interface.action.plain:
            self._allow_bare_calls(interface.action)
        self.example = {key: array.copy() for key, array in example.items()}
        forward, self._forward = self._forward, self.module  # A compiler would read them all.
        with attributes.noting_reads(self.module) as self._reads:
            TorchPolicy.act(self, example)
        self._forward = forward
        if forward is not self.module:
            TorchPolicy.act(self, {key: array.copy() for key, array in self.example.items()})

    def _allow_bare_calls(self, action: Shape) -> None:
        """With one array in and one out, and nothing around the call, `act` has little to do."""
        if self._staging is None and self.scope.mode is None:
            field = action.schema[ACTION]
            self._bare_action = field.shape
            types = field.dtype, action.unrounded[ACTION].dtype
            self._action_types = [getattr(torch, name) for name in types]

    def _wanted(self, interface: Interface) -> Schema:
        offered = schema_of(interface.example) | interface.observation.schema
        offered |= {ENV_INDEX: Field((), "int64")}
        offered |= {key: field for key, (_, field) in interface.previous().items()}
        reads = [as_key("in_keys", key) for key in self.module.in_keys]
        writes = [as_key("out_keys", key) for key in self.module.out_keys]
        self._carried = [key[1:] for key in writes if key[0] == "next" and len(key) > 1]
        for key in reads:
            known = (
                any(under(name, key) for name in (*offered, *self._lengths)) or key in self._carried
            )
            if not known and key not in writes and key != ("_",):
                raise _unknown_input(key, offered)
        read = {k: f for k, f in offered.items() if any(under(k, key) for key in reads)}
        return interface.observation.schema | read

    def _is_primed(self, key: Key) -> bool:
        declared = key in self.interface.observation.schema and "observation" not in key
        return declared and any(under(key, carried) for carried in self._carried)

    def _initial_state(self) -> dict[Key, torch.Tensor]:
        state = {}
        for name, value in (self._acting.initial_state or {}).items():
            key = as_key("initial_state", name)
            if not any(under(key, carried) for carried in self._carried):
                raise missing_key(("next", *key), "initial_state", self.module.out_keys)
            state[key] = torch.as_tensor(value)
        return state

    def _discover(self, example: Arrays, count: int) -> None:
        signature = self.signature
        absent = [k for k in self._carried if not any(under(s, k) for s in signature.state)]
        try:
            with torch.no_grad():
                outputs = self._call(self.tensors_of({k: a.copy() for k, a in example.items()}))
        except (TypeError, AttributeError, KeyError) as error:
            if not absent:
                raise
            raise OptionError(
                f"The policy failed without its state {key_name(absent[0])}, whose shape is "
                f"unknown ({error}). Pass acting=hr.Acting(initial_state={{{key_name(absent[0])}: "
                "torch.zeros(size)})."
            ) from error
        for key, value in outputs.items():
            if key in signature.inputs | signature.outputs or under(key, ACTION) or key == ("_",):
                continue
            if key in self._lengths:
                continue
            carried = key[0] == "next" and key[1:] in signature.state
            if not carried and any(under(key, k) for k in (*_DERIVED, *self.interface.recorded)):
                raise SchemaError(f"The policy writes {key_name(key)}, which collectors record.")
            field = signature.outputs[key] = field_of(key, value, 1)
            if key[0] == "next":
                if key[1:] in signature.inputs and key[1:] not in signature.state:
                    raise SchemaError(f"The policy can't carry {key_name(key[1:])} as its state.")
                signature.state.setdefault(key[1:], np.zeros(field.shape, field.numpy))
        for key, initial in signature.state.items():
            field = signature.outputs.get(("next", *key), signature.inputs.get(key))  # type: ignore[assignment]
            if (given := signature.inputs.get(key, field)).dtype != field.dtype:
                # Through PyTorch, as numpy would convert the bits that carry a bfloat16.
                converted = to_tensor(initial, given).to(getattr(torch, field.dtype))
                initial = signature.state[key] = to_array(converted)
            signature.inputs[key] = field
            signature.outputs.pop(key, None)
            example[key] = np.broadcast_to(initial, (count, *field.shape)).astype(field.numpy)

    def submit(self, group: int, inputs: Arrays) -> Result:
        self.refresh()
        return self.act(inputs), self.version

    def submit_tensors(self, inputs: dict[Key, torch.Tensor]) -> tuple[dict[Key, Any], int]:
        """`submit`, for tensors on its device. The result is as the policy gave it, unchecked."""
        self.refresh()
        with torch.no_grad():
            given = self._call({key: inputs[key] for key in self.signature.inputs})
        if absent := self.signature.outputs.keys() - given.keys():
            raise missing_key(min(absent), "Each call of the policy", given)
        return {key: given[key] for key in self.signature.outputs}, self.version

    def check_finite_actions(self, rows: Arrays) -> None:
        """Refuse a `[time, envs]` rollout with an action that `act` would have refused."""
        for key in self.interface.action.schema:
            if not (finite := np.isfinite(rows[key]).reshape(len(rows[key]), -1).all(1)).all():
                first = int(finite.argmin())
                what_happened = f"The policy gave NaN or infinite values for {key_name(key)}"
                inputs = {name: rows[name][first] for name in self.signature.inputs}
                _check_inputs(inputs, np.isfinite, what_happened)
                version = rows[POLICY_VERSION][first, 0]
                raise SchemaError(f"{what_happened}, with the weights of version {version}.")

    def refresh(self) -> None:
        """Load the newest weights, if there are newer ones."""
        if (store := self.store) and store.words[VERSION] != self.version:
            self.version = store.load(self.version, self.load)

    def load(self, weights: dict[str, Any]) -> None:
        if ATTRIBUTES in weights:
            attributes.apply(self.module, weights[ATTRIBUTES])
            weights = {name: array for name, array in weights.items() if name != ATTRIBUTES}
        if weights:
            loaded = self.module.state_dict()
            loaded.update(as_tensors(weights, self.signature.weights))
            with torch.no_grad():
                self.module.load_state_dict(loaded)

    def act(self, inputs: Arrays) -> Arrays:
        """The outputs for a batch. They may share memory with the inputs or the policy."""
        enabled = torch.is_grad_enabled()  # Envs share the thread, and may need gradients.
        _set_grad_enabled(False)
        try:
            if self._bare_action is None:
                count = len(next(iter(inputs.values())))
                return self.checked(self._call(self.tensors_of(inputs)), count)
            value = self._forward(torch.from_numpy(seen := inputs[OBSERVATION]))
            if type(value) is torch.Tensor and value.dtype in self._action_types:
                array = to_array(value)
                fits = array.shape == (len(seen), *self._bare_action)
                if fits and (array.dtype.kind != "f" or is_finite(array)):
                    return {ACTION: array}
            return self.checked({ACTION: value}, len(seen))
        except _NotFiniteError as error:
            # Infinite inputs may be meant, so only a result that isn't finite is put down to them.
            _check_inputs(inputs, np.isfinite, str(error))
            version = max(self.version, 0)
            raise SchemaError(f"{error}, with the weights of version {version}.") from None
        except SchemaError:
            raise
        except Exception as error:
            what_happened = f"The policy raised {error!r:.200}"
            _check_inputs(inputs, lambda array: ~np.isnan(array), what_happened)
            self._check_weights(what_happened)
            raise
        finally:
            _set_grad_enabled(enabled)

    def _check_weights(self, what_happened: str) -> None:
        if not isinstance(module := self.module, torch.nn.Module):
            return
        for name, weight in (*module.named_parameters(), *module.named_buffers()):
            if not torch.nn.parameter.is_lazy(weight) and weight.isnan().any():
                raise SchemaError(
                    f"{what_happened}, as the weight {name!r} of version {max(self.version, 0)} "
                    "has NaN. The learner may have diverged."
                )

    def _call(self, tensors: dict[Key, torch.Tensor]) -> dict[Key, Any]:
        """What the module gives for these inputs, by key and as yet unchecked."""
        if self.is_keyed:
            return self._call_keyed(tensors)
        with self.scope():
            value = self._forward(self.observation_of(tensors))
        try:
            return self.interface.action.split(value, "the policy")
        except SchemaError as error:
            raise _with_hint(error, value, None) from None

    def observation_of(self, tensors: dict[Key, torch.Tensor]) -> Any:
        """What a plain policy is called with: the observation, nested as its space is."""
        shape = self.interface.observation
        nested = shape.build(lambda key, _: tensors[key])
        # With no root, these are all the keys of a row, of which one may be the observation.
        return nested if shape.root else nested.get("observation", nested)

    def checked(self, given: Mapping[Key, Any], count: int) -> Arrays:
        """The outputs as arrays of their declared shapes and types."""
        outputs, action = {}, self.interface.action
        for key, field in self.signature.outputs.items():
            if (returned := given.get(key)) is None:
                raise missing_key(key, "Each call of the policy", given)
            value, shape = returned, (count, *field.shape)
            if isinstance(value, torch.Tensor):
                half = key in action.schema and value.dtype == torch.bfloat16
                value = to_array(value.float() if half else value)
            if type(value) is not np.ndarray or value.shape != shape or value.dtype != field.numpy:
                try:
                    value = exact(value, shape, field.numpy, key, _POLICY).astype(field.numpy)
                except SchemaError as error:
                    raise _with_hint(error, returned, action.leaves.get(key)) from None
            if value.dtype.kind == "f" and key in action.schema and not is_finite(value):
                raise _NotFiniteError(f"The policy gave NaN or infinite values for {key_name(key)}")
            outputs[key] = value
        return outputs

    def tensors_of(self, inputs: Arrays) -> dict[Key, torch.Tensor]:
        fields, others = self.signature.inputs, dict[Key, Any]()
        if self._variable:
            for key in self._variable:
                others |= self._variable_input(key, inputs[key], fields[key])
            fields = {key: field for key, field in fields.items() if not field.variable}
        if self._staging is None:
            return {key: to_tensor(inputs[key], field) for key, field in fields.items()} | others
        return self._staging.send({key: inputs[key] for key in fields}, fields) | others

    def _variable_input(self, key: Key, values: Array, field: Field) -> dict[Key, Any]:
        """Text or sequences as a batch holds them, or for a plain policy as a list."""
        if self.is_keyed:
            from headrace.storage import tensordicts

            return tensordicts.from_objects(key, values, field, self.device)
        return {key: [torch.tensor(v, device=self.device) if field.item else v for v in values]}

    def _call_keyed(self, tensors: dict[Key, torch.Tensor]) -> dict[Key, Any]:
        from headrace.storage import tensordicts

        count = len(next(iter(tensors.values())))
        data = tensordicts.nest(tensors, (count,))
        for name, size in self.interface.agents.items():
            if name in data:
                data[name].batch_size = (count, size)
        with self.scope():
            return tensordicts.flatten(self._forward(data))


class _NotFiniteError(SchemaError):
    """An action is NaN or infinite. `act` adds why."""


def is_finite(values: Array) -> bool:
    return math.isfinite(values.sum()) or bool(np.isfinite(values).all())


def _check_inputs(inputs: Arrays, is_sound: Callable[[Array], Array], what_happened: str) -> None:
    """Name an input that explains why a call failed. No restart would mend that."""
    for key, array in inputs.items():
        if array.dtype.kind == "f" and len(odd := array[~is_sound(array)]):
            raise SchemaError(
                f"{what_happened}, as its input {key_name(key)} has {odd[0]}. If that is an "
                "observation, mend the env, or wrap it to replace such values."
            )


def _unknown_input(key: Key, offered: Iterable[Key]) -> MissingKeyError:
    error = missing_key(key, _POLICY, offered)
    if "info" not in key[:-1]:
        return error
    return MissingKeyError(
        f"{error} If the info of a reset lacks it, give it a default: "
        f"hr.Recording(info_keys={{{key[-1]!r}: 0.0}})."
    )


def _with_hint(error: SchemaError, returned: Any, space: Any) -> SchemaError:
    """Add the remedy to an error about what the policy returned for an action of `space`."""
    if isinstance(returned, tuple):
        return SchemaError(
            f"The policy returned a tuple of {len(returned)}, but must return only the action. "
            "Wrap it to return the first item, or to store the others too, in a TensorDictModule "
            "with an out_key for each."
        )
    if hasattr(returned, "log_prob"):
        return SchemaError(f"{error} Return the distribution's sample().")
    if isinstance(space, spaces.Discrete) and getattr(returned, "shape", ())[-1:] == (space.n,):
        return SchemaError(
            f"{error} If those are values, logits or one-hot actions, return their argmax(-1), or "
            "an index drawn from them."
        )
    if isinstance(returned, int | float) or getattr(returned, "ndim", None) == 0:
        return SchemaError(f"{error} A policy gets a batch of observations, one for each env.")
    return error


def _explore(kind: str) -> None:
    """Without this, TorchRL's actors act deterministically. A plain policy needs no tensordict."""
    if "tensordict" not in sys.modules:
        return
    from tensordict.nn import InteractionType, set_interaction_type

    # It lasts as long as this actor's thread. The process may be the caller's.
    set_interaction_type(InteractionType(kind), thread_local=True).__enter__()
