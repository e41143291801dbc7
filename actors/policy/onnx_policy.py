"""Running a policy through ONNX Runtime.

Invariant: no rollout is stored before one of its steps has given what the eager policy gives, on
the same inputs, weights and random numbers. So does any step whose action isn't finite, or at which
the policy would have raised. A mismatch ends the run.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from headrace.actors.envs.spaces import Interface
from headrace.actors.options import Context, PolicyRecipe
from headrace.actors.policy import onnx_export
from headrace.actors.policy.torch_policy import TorchPolicy, is_finite
from headrace.storage.errors import HeadraceError, OptionError, key_name
from headrace.storage.schema import Array, Arrays
from headrace.storage.tensors import to_array

_TOLERANCE = 1e-3  # Both relative and absolute.
_ROUNDING = 1e-5  # The relative change of inputs and weights that stands for rounding errors.
_TRIES = 32  # With so many such changes, a near tie is all but sure to fall both ways.

# An export patches PyTorch for the whole process, which under hr.Inline() holds other actors too.
_exporting = threading.RLock()


class OnnxPolicy(TorchPolicy):
    """The model reads the eager policy's own tensors, so both always have the same weights."""

    def __init__(self, recipe: PolicyRecipe, context: Context, interface: Interface) -> None:
        self._runtime = onnx_export.import_onnxruntime()
        self._threads = 1 if recipe.shares_process else torch.get_num_threads()
        self._session: Any = None
        with _exporting:
            super().__init__(recipe, context, interface)
            self._export()

    def _export(self) -> None:
        example = {key: array.copy() for key, array in self.example.items()}
        state = self.scope.generator.get_state()
        try:
            self._model = model = onnx_export.export(self, self.tensors_of(example))
            self._inputs = {key: to_array(tensor) for key, tensor in model.inputs.values()}
            self._outputs = {key: to_array(tensor) for key, tensor in model.outputs.values()}
            self._passed = np.ones((), bool)
            self._open_session()
            self._run(self.example)
        except HeadraceError:
            raise
        except Exception as error:
            raise onnx_export.refusal(_root_cause(error)) from error
        self._size = len(next(iter(example.values())))
        fields = self.signature.outputs
        self._exact = all(
            (array.shape[1:], array.dtype) == (fields[key].shape, fields[key].numpy)
            for key, array in self._outputs.items()
        )
        actions = [self._outputs[key] for key in self.interface.action.schema]
        self._float_actions = [array for array in actions if array.dtype.kind == "f"]
        self._compared(self.example)
        self.scope.generator.set_state(state)

    def _open_session(self) -> None:
        model, share = self._model, self._runtime.OrtValue.ortvalue_from_numpy
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        packed = [share(to_array(tensor)) for tensor in model.packed.values()]
        options.add_external_initializers(list(model.packed), packed)
        session = self._runtime.InferenceSession(model.model, options, ["CPUExecutionProvider"])
        self._binding = binding = session.io_binding()
        read = {name: tensor for name, (_, tensor) in model.inputs.items()} | model.weights
        read |= {name: tensor for name, (tensor, _) in model.noise.items()}
        for name, tensor in read.items():
            binding.bind_ortvalue_input(name, share(to_array(tensor)))
        for name, (key, _) in model.outputs.items():
            binding.bind_ortvalue_output(name, share(self._outputs[key]))
        binding.bind_ortvalue_output(onnx_export.CHECK, share(self._passed))
        self._session = session

    def load(self, weights: dict[str, Array]) -> None:
        super().load(weights)
        if weights and self._model.packed:
            self._open_session()

    def act(self, inputs: Arrays) -> Arrays:
        """The outputs for a batch. The next call may overwrite them."""
        compares, count = self._is_checked_step(), len(next(iter(inputs.values())))
        if count == self._size:
            return self._act_on_batch(inputs, compares)
        # A batch of another size is run in parts. Repeated rows fill up the last.
        parts = []
        for first in range(0, count, self._size):
            rows = np.arange(first, first + self._size) % count
            part = self._act_on_batch({k: a[rows] for k, a in inputs.items()}, compares)
            parts.append({key: array.copy() for key, array in part.items()})
        return {key: np.concatenate([part[key] for part in parts])[:count] for key in parts[0]}

    def _act_on_batch(self, inputs: Arrays, compares: bool) -> Arrays:
        if not compares:
            outputs = self._run(inputs)
            if self._passed and all(map(is_finite, self._float_actions)):
                return outputs if self._exact else self.checked(outputs, self._size)
        return self._compared(inputs)

    def _run(self, inputs: Arrays) -> Arrays:
        for key, array in self._inputs.items():
            array[...] = inputs[key]
        for _, draw in self._model.noise.values():
            draw(generator=self.scope.generator)
        self._session.run_with_iobinding(self._binding)
        return self._outputs

    def _compared(self, inputs: Arrays) -> Arrays:
        """The model's outputs, if they are the eager policy's. What that raises is raised."""
        generator = self.scope.generator
        state = generator.get_state()
        outputs = self._run(inputs)

        def eager(inputs: Arrays) -> Arrays:
            generator.set_state(state)
            outputs = TorchPolicy.act(self, {key: array.copy() for key, array in inputs.items()})
            return {key: array.copy() for key, array in outputs.items()}

        with _exporting:
            results = [eager(inputs)]
            if _mismatch(outputs, results):
                for seed in range(_TRIES):
                    with self._rounded_otherwise(inputs, seed) as changed:
                        results.append(eager(changed))
                if mismatch := _mismatch(outputs, results):
                    raise OptionError(
                        f"With compile='onnx' and the weights of version {max(self.version, 0)}, "
                        f"the export gives {mismatch}. Leave compile='onnx' out."
                    )
        return outputs if self._exact else self.checked(outputs, self._size)

    @contextlib.contextmanager
    def _rounded_otherwise(self, inputs: Arrays, seed: int) -> Iterator[Arrays]:
        """Change the weights for a while, and give inputs that are changed as little."""
        random = np.random.default_rng(seed)

        def changed(array: Array) -> Array:
            if array.dtype.kind != "f":
                return array
            return np.asarray(array * random.normal(1, _ROUNDING, array.shape), array.dtype)

        weights = [to_array(each) for each in (self._model.weights | self._model.packed).values()]
        originals = [array.copy() for array in weights]
        try:
            for array in weights:
                array[...] = changed(array)
            yield {key: changed(array) for key, array in inputs.items()}
        finally:
            for array, original in zip(weights, originals, strict=True):
                array[...] = original


def _mismatch(outputs: Arrays, results: list[Arrays]) -> str | None:
    """Describe an output that equals none of the eager results, nor lies between them."""
    for key, wanted in results[0].items():
        got, all_wanted = outputs[key], np.stack([result[key] for result in results])
        agrees = (all_wanted == got).any(0)
        if wanted.dtype.kind == "f" and not agrees.all():
            nearest = np.clip(got, all_wanted.min(0), all_wanted.max(0))
            agrees |= np.isclose(got, nearest, _TOLERANCE, _TOLERANCE)
            agrees |= np.isnan(got) & np.isnan(wanted)
        if not agrees.all():
            return f"{got[~agrees][0]} for {key_name(key)} where PyTorch gives {wanted[~agrees][0]}"
    return None


def _root_cause(error: BaseException) -> str:
    """PyTorch's messages say first what failed, and last at which line of the policy."""
    while error.__cause__:
        error = error.__cause__
    text = str(error).strip()
    return text if len(text) < 1500 else f"{text[:500]}\n...\n{text[-1000:]}"
