"""An exported policy, as it travels between actors."""

from dataclasses import dataclass
from typing import Literal

from headrace.storage.schema import Array, Field, Key

Law = Literal["random", "standard_normal", "standard_exponential"]  # Methods of numpy's Generator.
CHECKS = "checks"  # The output that has a bool for each of a graph's `checks`.


@dataclass(frozen=True)
class Graph:
    """The policy for batches of one size. The dicts go by the model's names for its values.

    Attributes:
        model: The ONNX model.
        weights: The inputs that are weights, with their names in the state dict.
        packed: The same for weights that a session rearranges when it opens.
        noise: The inputs that take fresh random numbers in each call.
        outputs: Their keys, and their fields with the batch's axis.
        checks: What the policy would have raised for.
    """

    model: bytes
    size: int
    inputs: dict[str, Key]
    weights: dict[str, str]
    packed: dict[str, str]
    noise: dict[str, tuple[Law, Field]]
    outputs: dict[str, tuple[Key, Field]]
    checks: list[str]


@dataclass(frozen=True)
class Exported:
    """`graphs` go from the smallest batch to the largest. `weights` are the policy's first."""

    graphs: list[Graph]
    weights: dict[str, Array]
    threads: int
