"""Acting with an exported policy."""

from typing import Any

import numpy as np

from headrace.actors.envs.spaces import exact
from headrace.actors.policy import blame, onnx
from headrace.actors.policy.onnx.graph import CHECKS, Graph
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.weights import VERSION, WeightStore
from headrace.storage.schema import Array, Arrays, Schema


class Session:
    """A graph bound to arrays: it reads `inputs`, `noise` and `weights`, and writes `outputs`."""

    def __init__(
        self, graph: Graph, fields: Schema, weights: dict[str, Array], threads: int
    ) -> None:
        self.graph, self._weights, self._threads = graph, weights, threads
        self.inputs = {
            key: np.zeros((graph.size, *fields[key].shape), fields[key].numpy)
            for key in graph.inputs.values()
        }
        self.noise = {name: np.zeros(f.shape, f.numpy) for name, (_, f) in graph.noise.items()}
        self.outputs = {key: np.zeros(f.shape, f.numpy) for key, f in graph.outputs.values()}
        self._passed = np.ones(len(graph.checks), bool)
        self._session: Any = None

    def _open(self) -> None:
        onnx.without_telemetry()
        import onnxruntime

        graph, share = self.graph, onnxruntime.OrtValue.ortvalue_from_numpy
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        packed = [share(self._weights[name]) for name in graph.packed.values()]
        options.add_external_initializers(list(graph.packed), packed)
        session = onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
        self._binding = session.io_binding()
        read = {name: self.inputs[key] for name, key in graph.inputs.items()} | self.noise
        read |= {name: self._weights[weight] for name, weight in graph.weights.items()}
        for name, array in read.items():
            self._binding.bind_ortvalue_input(name, share(array))
        for name, (key, _) in graph.outputs.items():
            self._binding.bind_ortvalue_output(name, share(self.outputs[key]))
        if graph.checks:
            self._binding.bind_ortvalue_output(CHECKS, share(self._passed))
        self._session = session

    def note_changed(self, weights: dict[str, Array]) -> None:
        if not weights.keys().isdisjoint(self.graph.packed.values()):
            self._session = None

    def run(self) -> None:
        if self._session is None:
            self._open()
        self._session.run_with_iobinding(self._binding)
        if (failed := self._passed.tobytes().find(0)) >= 0:
            raise ValueError(f"The policy failed its check {self.graph.checks[failed]}")


class OnnxPolicy:
    """Acts as a `Policy` does, once `store` is set. Its random numbers follow `seed`."""

    store: WeightStore

    def __init__(self, signature: Signature, seed: int) -> None:
        exported = signature.exported
        assert exported is not None
        self.signature, self.version = signature, -1
        self._weights = {name: array.copy() for name, array in exported.weights.items()}
        self._sessions = {
            graph.size: Session(graph, signature.inputs, self._weights, exported.threads)
            for graph in exported.graphs
        }
        self._generator = np.random.default_rng([seed, 1])  # The envs' seeds come from `seed`.
        given, wanted = dict(exported.graphs[0].outputs.values()), signature.outputs
        self._to_cast = [key for key, field in wanted.items() if given[key].dtype != field.dtype]
        self._must_be_finite = [
            key for key, f in wanted.items() if key in signature.spaces and f.numpy.kind == "f"
        ]

    def refresh(self) -> None:
        """Load the newest weights, if there are newer ones."""
        if self.store.words[VERSION] != self.version:
            self.version = self.store.load(self.version, self._load)

    def _load(self, weights: dict[str, Array]) -> None:
        for name in weights.keys() & self._weights.keys():
            self._weights[name][...] = weights[name]
        for session in self._sessions.values():
            session.note_changed(weights)

    def act(self, inputs: Arrays) -> Arrays:
        """The outputs for a batch. The next call overwrites them."""
        count = len(next(iter(inputs.values())))
        try:
            session = self._sessions.get(count)
            return self._run(session, inputs) if session else self._in_parts(inputs, count)
        except Exception as error:
            blame.explain_call(error, inputs, self._weights.items(), max(self.version, 0))
            raise

    def _run(self, session: Session, inputs: Arrays) -> Arrays:
        for key, array in session.inputs.items():
            array[...] = inputs[key]
        for name, array in session.noise.items():
            getattr(self._generator, session.graph.noise[name][0])(dtype=array.dtype, out=array)
        session.run()
        outputs = session.outputs
        for key in self._to_cast:
            array, dtype = outputs[key], self.signature.outputs[key].numpy
            cast = exact(array, array.shape, dtype, key, blame.POLICY).astype(dtype)
            outputs = outputs | {key: cast}
        for key in self._must_be_finite:
            if not blame.is_finite(outputs[key]):
                raise blame.not_finite(key, max(self.version, 0))
        return outputs

    def _in_parts(self, inputs: Arrays, count: int) -> Arrays:
        """A batch of another size takes the largest graphs that fit. Repeats fill up the last."""
        fields = self.signature.outputs
        outputs = {key: np.empty((count, *f.shape), f.numpy) for key, f in fields.items()}
        first, sizes = 0, self._sessions.keys()
        while first < count:
            size = max((each for each in sizes if first + each <= count), default=min(sizes))
            rows = np.arange(first, first + size) % count
            part = self._run(self._sessions[size], {key: a[rows] for key, a in inputs.items()})
            for key, array in part.items():
                outputs[key][first : first + size] = array[: count - first]
            first += size
        return outputs
