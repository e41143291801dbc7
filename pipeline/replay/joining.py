"""One batch from those of several buffers."""

from collections.abc import Mapping

import torch
from tensordict import TensorDict, TensorDictBase

from headrace.storage.errors import OptionError, SchemaError, key_name
from headrace.storage.schema import INDEX, MASK, PRIORITY_WEIGHT, Key
from headrace.storage.tensordicts import flatten, nest

SOURCE: Key = ("source",)
_ONES = (PRIORITY_WEIGHT, MASK)  # Where only some batches have these, the others' rows count fully.


def joined(batches: Mapping[int, TensorDictBase]) -> TensorDict:
    """The keys that all have, and `source`, which is each batch's number."""
    first = next(iter(batches.values()))
    for source, batch in batches.items():
        if not isinstance(batch, TensorDictBase) or not batch.ndim:
            raise OptionError(
                f"In a mix, a transform must give a TensorDict of rows, but that of source "
                f"{source} gave {batch!r:.80}. Convert the mixed batch instead."
            )
    columns = {source: flatten(batch) for source, batch in batches.items()}
    for key in _ONES:
        if given := [column[key] for column in columns.values() if key in column]:
            for source, column in columns.items():
                if key not in column:
                    column[key] = given[0].new_ones((len(batches[source]), *given[0].shape[1:]))
    sample, *others = columns.values()
    keys = [key for key in sample if all(key in other for other in others)]
    _check_keys(keys, columns)
    leaves = {key: _concatenated(key, columns) for key in keys}
    device = leaves[keys[0]].device
    leaves[SOURCE] = torch.cat([torch.full(b.shape, n, device=device) for n, b in batches.items()])
    return nest(leaves, (len(leaves[SOURCE]), *first.shape[1:]), first.device)


def _check_keys(keys: list[Key], columns: Mapping[int, Mapping[Key, torch.Tensor]]) -> None:
    if any(key[:1] == SOURCE for key in keys):
        raise SchemaError(
            "A mix adds the key 'source', which its buffers store. Leave theirs out with keys=."
        )
    added = {INDEX, *_ONES}
    if added.issuperset(keys) and not all(map(added.issuperset, columns.values())):
        each = [f"source {n} has {', '.join(map(key_name, own))}" for n, own in columns.items()]
        raise SchemaError(f"The buffers of this mix store no key in common: {'; '.join(each)}.")


def _concatenated(key: Key, columns: Mapping[int, Mapping[Key, torch.Tensor]]) -> torch.Tensor:
    pieces = [column[key] for column in columns.values()]
    forms = [(piece.dtype, piece.shape[1:]) for piece in pieces]
    if forms.count(forms[0]) < len(forms):  # torch would promote types without a word.
        each = [f"{t} {list(s)} in source {n}" for n, (t, s) in zip(columns, forms, strict=True)]
        raise SchemaError(
            f"{key_name(key)} differs between the buffers of this mix: {', '.join(each)}. Store "
            "it alike, convert it in a buffer's transform, or leave it out with keys=."
        )
    return torch.cat(pieces)
