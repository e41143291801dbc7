"""D4RL's layout: arrays with a row for each step, and the episodes end to end.

Nothing but its arrays' names says what such a file holds. So where a name is missing, and an unread
array could be the missing one, the caller has to say what that array is.
"""

from collections.abc import Callable, Mapping

import numpy as np

from headrace.datasets.dataset import (
    LIMIT_ADVICE,
    NEXT_OBSERVATION,
    USUAL_NAMES,
    Dataset,
    LoadOptions,
    Span,
    check_outcomes_are_known,
    choose_arrays,
    is_within,
    listing,
)
from headrace.datasets.files import SavedArray
from headrace.storage.errors import DatasetError, key_name
from headrace.storage.schema import (
    ACTION,
    DONE,
    IS_INIT,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRAJ_IDS,
    TRUNCATED,
    under,
)


def describe(arrays: Mapping[str, SavedArray], options: LoadOptions) -> Dataset:
    names = choose_arrays(arrays, USUAL_NAMES, options.keys)
    actions = next(arrays[name] for key, name in names.items() if under(key, ACTION))
    steps = actions.shape[0] if actions.shape else 0
    dataset = Dataset("D4RL's layout", steps, arrays, names, lambda: [Span(arrays)], episodic=False)
    _check_unread(dataset, options)
    if not (dataset.marks_all_ends or dataset.saves_next or options.max_episode_steps):
        raise DatasetError(
            "it has neither 'timeouts' nor 'next_observations', so nothing shows where a time "
            f"limit ended an episode. Pass {LIMIT_ADVICE}"
        )
    check_outcomes_are_known(names, options)
    return dataset


def _check_unread(dataset: Dataset, options: LoadOptions) -> None:
    names, arrays = dataset.names, dataset.arrays
    unread = {
        name: saved
        for name in dataset.unread()
        if (saved := arrays[name]).shape[:1] == (dataset.steps,)
        and saved.dtype.kind in "biuf"
        and not any(is_within(name, group) for group in options.keys)
    }

    def refuse(could_be: Callable[[SavedArray], bool], lack: str, meanings: str) -> None:
        if found := [name for name, saved in unread.items() if could_be(saved)]:
            raise DatasetError(
                f"{lack}, and the unread {listing(found)} could be that. Say what each is with "
                f"keys=, as in keys={{{found[0]!r}: {meanings}, or give it None to leave it out."
            )

    def is_scalar(saved: SavedArray) -> bool:
        return saved.shape[1:] in ((), (1,))

    def could_mark_ends(saved: SavedArray) -> bool:
        """As flags, or as episode ids. With next observations, ids would show nothing more."""
        if not is_scalar(saved):
            return False
        values = saved[:]
        allowed = np.isin(values, (0, 1)) if dataset.saves_next else values == np.floor(values)
        return bool(allowed.all())

    if REWARD not in names:
        refuse(is_scalar, "it has no 'rewards'", f"{key_name(REWARD)}}}")
    if dataset.derives_next(options):
        shapes = {arrays[name].shape for key, name in names.items() if under(key, OBSERVATION)}
        lack = "it has no 'next_observations'"
        refuse(lambda saved: saved.shape in shapes, lack, f"{key_name(NEXT_OBSERVATION)}}}")
    if unread and not _shows_ends(dataset):
        refuse(
            could_mark_ends,
            "it lacks 'terminals' or 'timeouts' that show where episodes end",
            f"{key_name(DONE)}}} for any end, {key_name(TERMINATED)}, {key_name(TRUNCATED)}, "
            f"{key_name(IS_INIT)} for first steps or {key_name(TRAJ_IDS)} for episode ids",
        )


def _shows_ends(dataset: Dataset) -> bool:
    """Timeouts that are never set show nothing, unless next observations bear them out."""
    names = dataset.names
    if not (dataset.marks_all_ends and names.keys() & {TERMINATED, DONE}):
        return False
    if dataset.saves_next or names.keys() & {DONE, IS_INIT, TRAJ_IDS}:
        return True
    return bool(dataset.arrays[names[TRUNCATED]][:].any())
