"""What a policy reads and writes, as collectors and inference actors tell each other."""

from dataclasses import dataclass, field

from headrace.actors.envs.spaces import Interface
from headrace.actors.policy.weights import WeightFields
from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import Array, Arrays, Key, Schema


@dataclass
class Signature:
    """One env's share of a policy call.

    Attributes:
        inputs: The observation, and whatever else the policy reads.
        outputs: The action, and whatever else it writes.
        state: For each key that is carried from step to step, its value at a reset.
        previous: For each input that repeats a key of the last step, that key.
        weights: The tensors of the policy's state dict.
        late_weights: The values of those that the user's own module has yet to make.
        spaces: The observations and actions that the policy was tried on.
    """

    inputs: Schema
    outputs: Schema
    state: Arrays = field(default_factory=dict)
    previous: dict[Key, Key] = field(default_factory=dict)
    weights: WeightFields = field(default_factory=WeightFields)
    late_weights: dict[str, Array] = field(default_factory=dict)
    spaces: Schema = field(default_factory=dict)

    def check_serves(self, interface: Interface, collector: int) -> None:
        """Refuse envs with other spaces than those that the policy was tried on."""
        own, tried = interface.observation.schema | interface.action.schema, self.spaces
        for key in own | tried:
            if own.get(key) != tried.get(key):
                raise SchemaError(
                    f"{key_name(key)} is {own.get(key, 'absent')} in collector {collector}, but "
                    f"{tried.get(key, 'absent')} in collector 0. Collectors that share an "
                    "inference actor need the same spaces."
                )
