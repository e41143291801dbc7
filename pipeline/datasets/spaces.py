"""The spaces that an exported dataset declares: an env's, or unbounded ones from the schema."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from headrace.actors.envs.spaces import Shape, box_of
from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.schema import ACTION, OBSERVATION, Key, Schema, under

Space = gym.Space[Any]


@dataclass(frozen=True)
class Spaces:
    observation: Space
    action: Space
    env_spec: Any = None

    @classmethod
    def of(cls, env: Any, schema: Schema) -> "Spaces":
        """`env` is None, a Gymnasium id, an env or a factory. Refuses one that doesn't fit."""
        if env is None:
            return cls(_unbounded(schema, OBSERVATION), _unbounded(schema, ACTION))
        if isinstance(env, gym.vector.VectorEnv):
            spaces = cls(env.single_observation_space, env.single_action_space)
        elif isinstance(env, gym.Env):
            spaces = cls(env.observation_space, env.action_space, env.spec)
        elif isinstance(env, str) or callable(env):
            made = _make(env)
            try:
                return cls.of(made, schema)
            finally:
                made.close()
        else:
            raise OptionError(f"env must be a Gymnasium id, env or factory, not {env!r}.")
        spaces._check(schema)
        return spaces

    def shapes(self) -> dict[str, Shape]:
        """By their names in a dataset."""
        return {
            "observations": Shape(self.observation, OBSERVATION, float64=True),
            "actions": Shape(self.action, ACTION, float64=True),
        }

    def _check(self, schema: Schema) -> None:
        for shape in self.shapes().values():
            stored = {key: field for key, field in schema.items() if under(key, shape.root)}
            for key in stored | shape.schema:
                ours, theirs = stored.get(key), shape.schema.get(key)
                if not (ours and theirs and ours.shape == theirs.shape) or (
                    ours != theirs and {ours.numpy.kind, theirs.numpy.kind} != {"f"}
                ):
                    raise SchemaError(
                        f"{key_name(key)} is {ours or 'absent'} in the buffer, but "
                        f"{theirs or 'absent'} in env's space. Pass the env with the wrappers that "
                        "it was collected with, or leave env out."
                    )


def _make(env: Any) -> Any:
    try:
        made = gym.make(env) if isinstance(env, str) else env()
    except gym.error.Error as error:
        raise OptionError(f"Can't make env={env!r}: {error}") from error
    if not isinstance(made, gym.Env | gym.vector.VectorEnv):
        raise OptionError(f"env must make a Gymnasium env, but it gave {made!r}.")
    return made


def _unbounded(schema: Schema, root: Key) -> Space:
    if root in schema:
        return box_of(schema[root].shape, schema[root].numpy)
    names = dict.fromkeys(key[len(root)] for key in schema if under(key, root))
    places = [str(place) for place in range(len(names))]
    if set(names) == set(places):
        return gym.spaces.Tuple(_unbounded(schema, (*root, name)) for name in places)
    return gym.spaces.Dict({name: _unbounded(schema, (*root, name)) for name in names})
