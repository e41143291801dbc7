"""Running a user's policy on batches of arrays, with the weights that were last published."""

import contextlib
import functools
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from headrace.actors.options import Context, PolicyRecipe, call
from headrace.actors.policy import randomness, weight_store
from headrace.actors.policy.signature import (
    ENV_INDEX,
    PREVIOUS_ACTION,
    PREVIOUS_REWARD,
    Interface,
    Signature,
)
from headrace.actors.policy.weight_store import WeightStore
from headrace.actors.spaces import exact
from headrace.storage.errors import OptionError, SchemaError, key_name, missing_key
from headrace.storage.schema import (
    ACTION,
    DONE,
    IS_INIT,
    OBSERVATION,
    POLICY_VERSION,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    Arrays,
    Field,
    Key,
    Schema,
    as_key,
    under,
)
from headrace.storage.tensors import cuda
from headrace.storage.tensors.arrays import field_of, to_array, to_tensor

_POLICY = "The policy"
_RECORDED = (REWARD, DONE, TERMINATED, TRUNCATED, TRAJ_IDS, POLICY_VERSION, ("next", *OBSERVATION))


class Policy:
    """A private copy of the policy. Make it, call `probe`, set `store`, then call `act`."""

    store: WeightStore

    def __init__(self, recipe: PolicyRecipe, context: Context) -> None:
        torch.set_grad_enabled(False)  # For this actor's thread only.
        self._acting = recipe.acting
        self._device = cuda.resolve(recipe.acting.device, "Acting.device")
        seeded = functools.partial(
            randomness.seeded, device=self._device, shares_process=recipe.shares_process
        )
        self.module = recipe.copier()
        if recipe.is_factory:
            with seeded(recipe.seed)():  # The same in every actor, so version 0 is one policy.
                self.module = call(self.module, context)
        if not callable(self.module):
            raise OptionError(f"policy_factory returned {self.module!r:.80}, which isn't callable.")
        if isinstance(self.module, torch.nn.Module):
            self.module = self.module.to(self._device).eval()
        self.scope = seeded(context.seed)
        self._forward = self.module
        if options := recipe.acting.compile:
            self._forward = torch.compile(self.module, **({} if options is True else options))
        self._keyed = hasattr(self.module, "in_keys") and hasattr(self.module, "out_keys")
        _explore(recipe.acting.exploration)
        self._staging = cuda.Staging(self._device) if self._device.type == "cuda" else None
        self._bare_action: Field | None = None
        self.version = -1

    def probe(self, interface: Interface) -> Signature:
        """Call the policy on first observations, to learn what it reads and writes."""
        self._interface = interface
        count = len(next(iter(interface.example.values())))
        inputs, state = dict(interface.observation.schema), {}
        if self._keyed:
            inputs, given = self._wanted(interface), self._initial_state()
            inputs |= {key: field_of(key, value, 0) for key, value in given.items()}
            state = {key: to_array(value) for key, value in given.items()}
        elif self._acting.initial_state:
            raise OptionError("initial_state needs a policy that is a TensorDictModule.")
        self.signature = Signature(
            inputs, dict(interface.action.schema), state, weights_of(self.module)
        )
        example = {key: np.zeros((count, *f.shape), f.numpy) for key, f in inputs.items()}
        example |= {key: array.copy() for key, array in interface.example.items() if key in inputs}
        if self._keyed:
            self._discover(example, count)
        elif interface.observation.plain and interface.action.plain and not self._staging:
            self._bare_action = interface.action.schema[ACTION]  # One array in, and one out.
            self._action_type = getattr(torch, self._bare_action.dtype)
        self.act(example)
        self.signature.weights = weights_of(self.module)  # Lazy modules have them only now.
        return self.signature

    def _wanted(self, interface: Interface) -> Schema:
        offered = {
            **interface.observation.schema,
            IS_INIT: Field((1,), "bool"),
            ENV_INDEX: Field((), "int64"),
            PREVIOUS_REWARD: Field((1,), "float32"),
            **{PREVIOUS_ACTION + key[1:]: field for key, field in interface.action.schema.items()},
        }
        reads = [as_key("in_keys", key) for key in self.module.in_keys]
        writes = [as_key("out_keys", key) for key in self.module.out_keys]
        self._carried = [key[1:] for key in writes if key[0] == "next" and len(key) > 1]
        for key in reads:
            known = any(under(name, key) for name in offered) or key in self._carried
            if not known and key not in writes and key != ("_",):
                raise missing_key(key, _POLICY, offered)
        wanted = [*reads, OBSERVATION]
        return {k: f for k, f in offered.items() if any(under(k, key) for key in wanted)}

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
            outputs = self._call_keyed(example, count)
        except (TypeError, AttributeError, KeyError) as error:
            if not absent:
                raise
            raise OptionError(
                f"The policy failed without its state {key_name(absent[0])}, whose shape is "
                f"unknown ({error}). Pass acting=hr.Acting(initial_state={{{key_name(absent[0])}: "
                "torch.zeros(size)})."
            ) from error
        for key, value in outputs.items():
            if key in signature.inputs or under(key, ACTION) or key == ("_",):
                continue
            if any(under(key, recorded) for recorded in _RECORDED):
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

    def refresh(self) -> None:
        """Load the newest weights, if there are newer ones."""
        if self.store.words[weight_store.VERSION] != self.version:
            self.version = self.store.load(self.version, self._load)

    def _load(self, weights: dict[str, Any]) -> None:
        if weights:
            loaded, fields = self.module.state_dict(), self.store.fields
            loaded.update({name: to_tensor(array, fields[name]) for name, array in weights.items()})
            self.module.load_state_dict(loaded)

    def act(self, inputs: Arrays) -> Arrays:
        """The outputs for a batch. They may share memory with the inputs or the policy."""
        if field := self._bare_action:
            seen = inputs[OBSERVATION]
            if self.scope is contextlib.nullcontext:
                value = self._forward(torch.from_numpy(seen))
            else:
                with self.scope():
                    value = self._forward(torch.from_numpy(seen))
            if type(value) is torch.Tensor and value.dtype is self._action_type:
                array = to_array(value)
                fits = array.shape == (len(seen), *field.shape)
                if fits and (array.dtype.kind != "f" or _finite(array)):
                    return {ACTION: array}
            return self._checked({ACTION: value}, len(seen))
        count = len(next(iter(inputs.values())))
        if self._keyed:
            return self._checked(self._call_keyed(inputs, count), count)
        tensors, shape = self._tensors(inputs), self._interface.observation
        nested = tensors[OBSERVATION] if shape.plain else shape.build(lambda key, _: tensors[key])
        with self.scope():
            given = self._interface.action.split(self._forward(nested), "the policy")
        return self._checked(given, count)

    def _checked(self, given: Mapping[Key, Any], count: int) -> Arrays:
        outputs, action = {}, self._interface.action
        for key, field in self.signature.outputs.items():
            if (value := given.get(key)) is None:
                raise missing_key(key, "Each call of the policy", given)
            if isinstance(value, torch.Tensor):
                half = key in action.schema and value.dtype == torch.bfloat16
                value = to_array(value.float() if half else value)
            shape_ok = type(value) is np.ndarray and value.shape == (count, *field.shape)
            if not shape_ok or value.dtype != field.numpy:
                value = exact(value, (count, *field.shape), field.numpy, key, _POLICY)
                value = value.astype(field.numpy)
            if value.dtype.kind == "f" and key in action.schema and not _finite(value):
                raise SchemaError(
                    f"The policy gave NaN or infinite values for {key_name(key)}, with the weights "
                    f"of version {max(self.version, 0)}."
                )
            outputs[key] = value
        return outputs

    def _tensors(self, inputs: Arrays) -> dict[Key, torch.Tensor]:
        fields = self.signature.inputs
        if self._staging is None:
            return {key: to_tensor(inputs[key], field) for key, field in fields.items()}
        return self._staging.send({key: inputs[key] for key in fields}, fields)

    def _call_keyed(self, inputs: Arrays, count: int) -> dict[Key, Any]:
        from headrace.storage.tensors import tensordicts

        data = tensordicts.nest(self._tensors(inputs), (count,))
        with self.scope():
            return tensordicts.flatten(self._forward(data))


def _finite(values: Any) -> bool:
    return math.isfinite(values.sum()) or bool(np.isfinite(values).all())


def weights_of(module: Any) -> dict[str, Field]:
    state: Mapping[str, Any] = module.state_dict() if hasattr(module, "state_dict") else {}
    return {
        name: field_of((name,), value, 0)
        for name, value in state.items()
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    }


def _explore(kind: str) -> None:
    """Without this, TorchRL's actors act deterministically. A plain policy needs no tensordict."""
    if "tensordict" not in sys.modules:
        return
    from tensordict.nn import InteractionType, set_interaction_type

    # It lasts as long as this actor's thread. The process may be the caller's.
    set_interaction_type(InteractionType(kind), thread_local=True).__enter__()
