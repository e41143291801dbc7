"""Random actions: those of the space's own `sample`, within an `action_mask` where there is one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from headrace.actors.envs.spaces import Shape, on_host
from headrace.storage.errors import SchemaError
from headrace.storage.schema import OBSERVATION, Array, Arrays, under

MASK = "action_mask"
_OBSERVED = (*OBSERVATION, MASK)


class RandomActions:
    """Draws actions from the spaces in `each`, which all have the fields of `shape`.

    Equal spaces of Gymnasium's own classes are drawn as a batch, which is many times faster.
    """

    def __init__(self, shape: Shape, each: Sequence[Any], seed: int) -> None:
        self._shape = shape
        first, self._generator = each[0], np.random.default_rng(seed)
        self._batch = None
        if _is_stock(first) and all(s is first or (_is_stock(s) and s == first) for s in each):
            self._each = [_finite(first)] * len(each)
            self._batch = batch_space(self._each[0], len(each))
            self._batch.seed(seed)
        else:
            self._each = [_finite(space) if _is_stock(space) else space for space in each]
        self._seeded = False

    def draw(self, places: Array, masks: Sequence[Any] | Array | None) -> Arrays:
        """An action from each of these spaces. `masks` has a mask or None for each, or is None."""
        if masks is None and self._batch is not None:
            drawn = self._shape.split(self._batch.sample(), "The action space")
            leaves = {key: leaf[: len(places)] for key, leaf in drawn.items()}
        elif (allowed := self._discrete_masks(masks)) is not None:
            scores = (1 + self._generator.random(allowed.shape)) * allowed
            leaves = {self._shape.root: scores.argmax(1) + self._each[0].start}
        else:
            leaves = self._one_by_one(places, [None] * len(places) if masks is None else masks)
        return {key: np.asarray(leaves[key], f.numpy) for key, f in self._shape.unrounded.items()}

    def _discrete_masks(self, masks: Any) -> Array | None:
        space = self._each[0]
        if self._batch is None or not isinstance(space, spaces.Discrete):
            return None
        try:
            allowed = np.asarray(masks)
        except (TypeError, ValueError):  # Some envs have none, or they are on a GPU.
            return None
        return allowed != 0 if allowed.shape[1:] == (space.n,) else None

    def _one_by_one(self, places: Array, masks: Sequence[Any] | Array) -> dict[Any, Any]:
        if not self._seeded:
            self._seeded = True
            for space in {id(space): space for space in self._each}.values():
                space.seed(int(self._generator.integers(2**31)))
        drawn = [
            self._shape.split(_sample(self._each[place], mask), "The action space")
            for place, mask in zip(places, masks, strict=True)
        ]
        return {key: [one[key] for one in drawn] for key in self._shape.schema}


def _sample(space: Any, mask: Any) -> Any:
    if mask is None:
        return space.sample()
    try:
        return space.sample(mask=_as_gymnasium_takes(space, mask))
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise SchemaError(
            f"Random steps obey the env's action_mask, but it doesn't fit the action space {space} "
            f"({error}). Give the mask a flag for each choice, or another name."
        ) from error


def observed_masks(observation: Shape, inputs: Arrays, places: Array) -> Any:
    """The mask in the observation of each of these envs, or None if observations have none."""
    if _OBSERVED in observation.schema:
        return inputs[_OBSERVED][places]
    if any(under(key, _OBSERVED) for key in observation.schema):
        return [observation.for_env(inputs, place)[MASK] for place in places]
    return None


def flat_mask(mask: Any) -> Array:
    """A mask as flags. One with a part for each of several choices is joined."""
    if isinstance(mask, Mapping | tuple) and np.ndim(next(iter(_parts(mask)))):
        return np.concatenate([flat_mask(part).ravel() for part in _parts(mask)])
    return np.asarray(on_host(mask)) != 0  # type: ignore[no-any-return]


def _parts(mask: Any) -> Any:
    return mask.values() if isinstance(mask, Mapping) else mask


def _as_gymnasium_takes(space: Any, mask: Any) -> Any:
    if mask is None or isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.Dict):
        return {name: _as_gymnasium_takes(space[name], mask[name]) for name in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple(_as_gymnasium_takes(*pair) for pair in zip(space.spaces, mask, strict=True))
    if isinstance(space, spaces.MultiDiscrete):
        flags = np.concatenate([flat_mask(part).ravel() for part in mask]).astype(np.int8)
        return tuple(np.split(flags, np.cumsum(space.nvec)[:-1]))
    # For MultiBinary, 1 would force a bit, and 2 leaves it free.
    return flat_mask(mask).astype(np.int8) * (2 if isinstance(space, spaces.MultiBinary) else 1)


def _inner(space: Any) -> Any:
    return _parts(space.spaces) if isinstance(space, spaces.Dict | spaces.Tuple) else ()


def _is_stock(space: Any) -> bool:
    """Whether its `sample` is Gymnasium's."""
    module = getattr(space.sample, "__module__", None) or ""
    stock = module.startswith("gymnasium.") and "sample" not in vars(space)
    return stock and all(map(_is_stock, _inner(space)))


def _finite(space: Any) -> Any:
    """A copy in which bounds beyond float32 count as none. Draws up to them would overflow."""
    space = copy.deepcopy(space)
    boxes, largest = [space], np.finfo(np.float32).max
    for box in boxes:
        boxes += _inner(box)
        if isinstance(box, spaces.Box) and box.dtype == np.float64:
            box.bounded_below &= box.low >= -largest
            box.bounded_above &= box.high <= largest
            box.low[~box.bounded_below], box.high[~box.bounded_above] = -np.inf, np.inf
    return space
