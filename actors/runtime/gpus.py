"""Giving Ray's actors their GPUs.

None is reserved, unless an actor's options say so. A share, however small, would keep out a learner
that asks for a whole card, and would wait for ever behind one that came first. So this does what
Ray would do with that share: it finds a node with a card, and shows the actor only that card.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from typing import TypeVar

from headrace.storage.errors import DeviceError

T = TypeVar("T")

# Other allocators can't share memory between processes, or need the right to trace them.
_SHAREABLE = dict.fromkeys(
    ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:False"
)
_ALL_CARDS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def variables(device: str, *, stores: bool, booked: bool) -> dict[str, str]:
    """An actor's environment. It sees every card, unless any will do and Ray books it one."""
    if device == "cpu" or (device == "cuda" and booked):
        return {}
    return _ALL_CARDS | (_SHAREABLE if stores else {})


def _counts() -> dict[str, int]:
    return {n["NodeID"]: int(n["Resources"].get("GPU", 0)) for n in sys.modules["ray"].nodes()}


def places(nodes: list[str], device: str) -> list[str]:
    """The nodes that have the device, each once for every card that will do. All, if none has."""
    if device == "cpu":
        return nodes
    counts = _counts()
    if numbered := re.match(r"cuda:(\d+)", device):
        found = [node for node in nodes if counts.get(node, 0) > int(numbered[1])]
    else:
        found = [node for node in nodes for _ in range(counts.get(node, 0))]
    return found or nodes


def on_own_card(index: int, factory: Callable[[], T]) -> T:
    """Build an actor that sees one of its node's cards. They take turns by `index`."""
    here = sys.modules["ray"].get_runtime_context().get_node_id()
    if count := _counts()[here]:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = list(map(str, range(count))) if listed is None else listed.split(",")[:count]
        os.environ["CUDA_VISIBLE_DEVICES"] = cards[index % len(cards)]
    return factory()


def on_card(device: str, factory: Callable[[], T]) -> T:
    """Build an actor whose thread has that card as its current one."""
    from headrace.storage.columns import cuda

    with contextlib.suppress(DeviceError):  # Whatever needs the card will name what is wrong.
        cuda.use(device)
    return factory()
