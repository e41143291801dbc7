"""Publishing a learner's weights."""

import contextlib
from typing import Any

from headrace.actors.policy.state_dict import checked
from headrace.actors.policy.weights import WeightStore
from headrace.storage.threads import WouldBlockError, in_thread, try_on_loop


async def publish(home: WeightStore, weights: Any) -> int:
    """It reads the weights before it awaits, or another task's optimizer step could tear them."""
    arrays = checked(weights, home.fields)
    with contextlib.suppress(WouldBlockError):
        return try_on_loop(home.publish, arrays)
    copies = {name: array.copy() for name, array in arrays.items()}  # The caller may be cancelled.
    return await in_thread(home.publish, copies)
