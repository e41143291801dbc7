"""Following episodes from rollout to rollout: their ids, returns and lengths."""

from typing import Any, NamedTuple

import numpy as np

from headrace.actors.collect.rollout import FLAGS, ID_BITS, STEP, Finished
from headrace.actors.envs.base import Envs, EpisodeNote
from headrace.storage.schema import DONE, IS_INIT, POLICY_VERSION, SKIP, TRAJ_IDS, Array, Arrays

_MANY_TRACKS = 128  # From here on, a loop over time is faster than accumulating along that axis.


class _Game(NamedTuple):
    """What is scored as one episode, or the part of it that is over."""

    episode_return: float
    length: int
    version: int
    track: int
    first_version: int


class EpisodeTracker:
    """Follows the episodes of each track of `envs`. `stream` makes its ids unique.

    An episode's score is that of its rows, unless the adapter's notes say otherwise.
    """

    def __init__(self, envs: Envs, first_env: int, stream: int) -> None:
        self._first_env, self._rewards, self._players = first_env, envs.rewards, envs.players
        self._last_id = (stream << ID_BITS) - 1
        self._steps = np.zeros(envs.tracks, np.int64)
        # Of each track's episode under way: its id, first version and first STEP, and its return.
        self._ids, self._versions, self._first_steps = np.zeros((3, envs.tracks), np.int64)
        self._returns = np.zeros(envs.tracks)
        self._games: dict[int, _Game] = {}  # By track: the earlier part of its game.

    @property
    def returns(self) -> Array:
        """For each track, the return so far of its episode under way."""
        returns = self._returns.copy()
        returns[list(self._games)] += [game.episode_return for game in self._games.values()]
        return returns

    @property
    def lengths(self) -> Array:
        """For each track, the steps so far of its episode under way."""
        lengths = self._steps - self._first_steps
        for track, game in self._games.items():
            lengths[track] += game.length
        return lengths

    def add(self, rows: Arrays, notes: dict[int, EpisodeNote]) -> Finished:
        """Fill in the ids and STEP of `[time, tracks]` rows. Returns the episodes that they end."""
        kept, tracks = rows[FLAGS] < SKIP, len(self._ids)

        # Number these rows' pieces of episodes: first those under way, then each new one.
        begins = np.flatnonzero(rows[IS_INIT][..., 0] & kept)
        pieces = np.zeros(kept.shape, np.int64)
        pieces.ravel()[begins] = np.arange(tracks, tracks + len(begins))
        latest = self._follow(pieces, rows)
        ids = np.concatenate([self._ids, self._last_id + 1 + np.arange(len(begins))])
        self._last_id += len(begins)
        ids.take(pieces, out=rows[TRAJ_IDS], mode="clip")

        flat, versions = pieces.ravel(), rows[POLICY_VERSION].ravel()
        first_versions = np.concatenate([self._versions, versions[begins]])
        steps = rows[STEP].ravel()
        first_steps = np.concatenate([self._first_steps, steps[begins]])
        returns: Array = np.concatenate([self._returns, np.zeros(len(begins))])
        total = np.zeros(kept.shape)
        for key in filter(rows.__contains__, self._rewards):  # The first row may have yet to come.
            each = rows[key].reshape(*kept.shape, -1)
            rewards = each[..., 0] if each.shape[2] == 1 else each.sum(2, np.float64)
            np.putmask(rewards, ~kept, 0)
            total += rewards
        np.add.at(returns, flat, total.ravel())  # Row by row, so no return depends on the rollouts.

        ends = np.flatnonzero(rows[DONE][..., 0] & kept)
        ended, next_steps = flat[ends], steps[ends] + 1
        lengths = next_steps - first_steps[ended]
        games = [returns[ended], lengths, versions[ends], ends % tracks, first_versions[ended]]
        returns[ended], first_steps[ended] = 0, next_steps
        self._ids, self._versions = ids[latest], first_versions[latest]
        self._returns, self._first_steps = returns[latest], first_steps[latest]
        if self._games or any(n.score or n.goes_on or n.after for n in notes.values()):
            newest = int(rows[POLICY_VERSION][kept].max(initial=-1))
            return self._finished(*self._rescore(ends, games, notes, newest))
        infos = [notes[end].info if end in notes else {} for end in ends.tolist()] if notes else []
        return self._finished(games, infos)

    def _follow(self, pieces: Array, rows: Arrays) -> Array:
        """Give each row its track's piece and STEP. Returns each track's last piece."""
        latest, steps = np.arange(len(self._ids)), self._steps
        taken = rows[FLAGS] != SKIP  # A lost step counts, which leaves a gap.
        if len(latest) < _MANY_TRACKS:
            np.maximum(pieces[0], latest, out=pieces[0])
            np.maximum.accumulate(pieces, out=pieces)
            rows[STEP][...] = steps + taken.cumsum(0) - taken
            steps += taken.sum(0)
            last: Array = pieces[-1]
            return last
        for line, numbers, real in zip(pieces, rows[STEP], taken, strict=True):
            latest = np.maximum(line, latest, out=line)
            numbers[:] = steps
            steps += real
        return latest

    def _rescore(
        self, ends: Array, games: list[Array], notes: dict[int, EpisodeNote], newest: int
    ) -> tuple[list[Array], list[dict[str, Any]]]:
        """Apply the notes to the episodes that end at `ends`, in the order of their rows."""
        episodes = dict(zip(ends.tolist(), map(_Game, *(a.tolist() for a in games)), strict=True))
        whole, infos = [], []

        def add(part: _Game, info: dict[str, Any] | None, score: Any = None) -> None:
            game = part
            if earlier := self._games.pop(part.track, None):
                game = part._replace(
                    episode_return=earlier.episode_return + part.episode_return,
                    length=earlier.length + part.length,
                    first_version=earlier.first_version if earlier.length else part.first_version,
                )
            if info is None:
                self._games[part.track] = game
            else:
                whole.append(
                    game._replace(episode_return=score[0], length=score[1]) if score else game
                )
                infos.append(info)

        for place in sorted(episodes.keys() | notes.keys()):
            note = notes.get(place) or EpisodeNote({})
            if place in episodes:
                add(episodes[place], None if note.goes_on else note.info, note.score)
            for reward, info in note.after:
                add(_Game(reward, 0, newest, place % len(self._ids), newest), info)
        return list(np.array(whole, float).reshape(-1, len(_Game._fields)).T), infos

    def _finished(self, games: list[Array], infos: list[dict[str, Any]]) -> Finished:
        lengths, versions, tracks, first_versions = (np.asarray(a, np.int64) for a in games[1:])
        envs, players = np.divmod(tracks, max(self._players, 1))
        return Finished(
            games[0],
            lengths,
            versions,
            envs + self._first_env,
            first_versions,
            players if self._players else players - 1,
            infos if any(infos) else None,
        )
