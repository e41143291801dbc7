"""What PettingZoo's parallel and turn-based envs share: their agents and those agents' spaces."""

from collections.abc import Callable, Sequence
from typing import Any

from headrace.storage.errors import SchemaError


def possible_agents(envs: Sequence[Any]) -> list[Any]:
    agents = [list(getattr(env, "possible_agents", ())) for env in envs]
    if not agents[0] or any(each != agents[0] for each in agents):
        raise SchemaError(
            "A row has a place for each agent, so all of a collector's PettingZoo envs need the "
            "same possible_agents, with every agent that may ever appear."
        )
    return agents[0]


def shared_space(space_of: Callable[[Any], Any], agents: list[Any], who: str, what: str) -> Any:
    """The one space of these agents. `what` says which, and `who` names them in an error."""
    first = space_of(agents[0])
    for agent in agents[1:]:
        if (other := space_of(agent)) != first:
            raise SchemaError(
                f"The agents of {who} need equal {what} spaces, but {agents[0]!r} has {first} and "
                f"{agent!r} has {other}. Pad the spaces, as SuperSuit's wrappers do, or use a "
                "parallel env in which such agents have different names before their numbers."
            )
    return first
