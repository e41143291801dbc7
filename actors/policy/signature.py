"""What a policy reads and writes, as collectors and inference actors tell each other."""

from dataclasses import dataclass, field

from headrace.actors.spaces import Shape
from headrace.storage.errors import SchemaError, key_name
from headrace.storage.schema import ACTION, OBSERVATION, Arrays, Field, Key, Schema, under

ENV_INDEX: Key = ("env_index",)
PREVIOUS_ACTION: Key = ("previous_action",)
PREVIOUS_REWARD: Key = ("previous_reward",)


@dataclass
class Interface:
    """A collector's envs as a policy meets them. `example` has real first observations."""

    observation: Shape
    action: Shape
    example: Arrays


@dataclass
class Signature:
    """One env's share of a policy call.

    Attributes:
        inputs: The observation, and whatever else the policy reads.
        outputs: The action, and whatever else it writes.
        state: For each key that is carried from step to step, its value at a reset.
        weights: The tensors of the policy's state dict.
    """

    inputs: Schema
    outputs: Schema
    state: Arrays = field(default_factory=dict)
    weights: dict[str, Field] = field(default_factory=dict)

    def check_serves(self, interface: Interface, collector: int) -> None:
        """Refuse envs with other spaces than those that the policy was tried on."""
        own = interface.observation.schema | interface.action.schema
        tried = {
            key: found
            for key, found in (self.inputs | self.outputs).items()
            if under(key, OBSERVATION) or under(key, ACTION)
        }
        for key in own | tried:
            if own.get(key) != tried.get(key):
                raise SchemaError(
                    f"{key_name(key)} is {own.get(key, 'absent')} in collector {collector}, but "
                    f"{tried.get(key, 'absent')} in collector 0. Collectors that share an "
                    "inference actor need the same spaces."
                )
