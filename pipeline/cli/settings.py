"""A learner's settings, from the flags and config keys that aren't options of the command."""

import dataclasses
import inspect
import json
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from headrace import OptionError
from headrace.cli.config import nearest, unknown_key
from headrace.cli.options import Given, type_fault


def settings_in(words: Sequence[str]) -> dict[str, Given]:
    """Read `--name value ...` and `--name=value`."""
    found: dict[str, Given] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            values = [value] if equals else []
            found[name] = Given(values)
        elif values is None:
            raise OptionError(f"{word!r} follows no flag. Options are given as in --seed 1.")
        else:
            values.append(word)
    return found


def types_of(settings: type) -> dict[str, Any]:
    """The type of each field of a `Settings` dataclass."""
    fields = dataclasses.fields(settings)
    return {each.name: _resolved(each, settings) for each in fields if each.init}


def _resolved(field: dataclasses.Field[Any], settings: type) -> Any:
    """Each alone, as one may name what is imported only for type checkers. That one stays text."""
    owner = next(base for base in settings.__mro__ if field.name in inspect.get_annotations(base))
    alone = type("Alone", (), {"__module__": owner.__module__, "__annotations__": {"": field.type}})
    try:
        return typing.get_type_hints(alone)[""]
    except (NameError, AttributeError, TypeError):
        return field.type


def check_declared(settings: type, learner: str) -> None:
    """Refuse a class that would silently lose one of its settings, or a new default for one."""
    own, annotated = vars(settings), inspect.get_annotations(settings)
    if not dataclasses.is_dataclass(settings) or (annotated and "__dataclass_fields__" not in own):
        raise OptionError(f"{learner}.Settings must be a dataclass. Put @dataclass above it.")
    for field in dataclasses.fields(settings):
        value = own.get(field.name, field.default)
        if (
            field.name not in annotated
            and not hasattr(value, "__get__")
            and value is not field.default
        ):
            raise OptionError(
                f"{learner}.Settings gives {field.name} no type, so its dataclass would ignore the "
                f"new default. Write {field.name}: {type(value).__name__} = {value!r}."
            )


def check_required(settings: type, given: Collection[str], learner: str) -> None:
    """Refuse to go on without a setting that has no default."""
    for field in dataclasses.fields(settings):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.init and field.name not in given:
            raise OptionError(
                f"{learner}'s setting {field.name} has no default. Give it as "
                f"--{field.name.replace('_', '-')}, or in the config."
            )


def convert(
    given: Mapping[str, Given], kinds: Mapping[str, Any], options: Collection[str], learner: str
) -> dict[str, Any]:
    """The values as the types in `kinds`. Any other name is refused, with the nearest."""
    values = {}
    for typed, each in given.items():
        name = typed if each.file else typed.replace("-", "_")
        value, negated = each.value, name.removeprefix("no_")
        if name not in kinds and not each.file and not value and kinds.get(negated) is bool:
            name, value = negated, ["false"]
        try:
            if name not in kinds:
                raise OptionError(_unknown(typed, each, kinds, options, learner))
            values[name] = _converted(name, kinds[name], Given(value, each.file))
        except OptionError as error:
            raise OptionError(f"{each.file}: {error}" if each.file else str(error)) from None
    return values


def _converted(name: str, kind: Any, given: Given) -> Any:
    """As the first type of a union that fits. Any word fits text, so that is tried last."""
    union = typing.get_origin(kind) in (types.UnionType, typing.Union)
    choices = [each for each in typing.get_args(kind) if each is not types.NoneType]
    faults = []
    for each in sorted(choices, key=lambda each: each is str) if union else [kind]:
        try:
            return _checked(name, each, given.value if given.file else _parsed(each, given.value))
        except OptionError as error:
            faults.append(error)
    raise faults[0]


def _item_type(kind: Any) -> Any:
    """The type of a list's or tuple's items, or None if it is neither."""
    listed = typing.get_origin(kind) in (list, tuple, Sequence)
    return typing.get_args(kind)[0] if listed else None


def _parsed(kind: Any, words: list[str]) -> Any:
    """What a config would hold in place of these words."""
    if item := _item_type(kind):
        return [_parsed(item, [word]) for word in words]
    if len(words) != 1:
        return True if kind is bool and not words else words
    if kind is str or words[0] in typing.get_args(kind):
        return words[0]
    try:
        return float(words[0]) if kind is float else json.loads(words[0].lower())
    except ValueError:
        return words[0]


def _checked(name: str, kind: Any, value: Any) -> Any:
    if item := _item_type(kind):
        if not isinstance(value, list):
            raise OptionError(f"{name} must be a list, not {value!r}.")
        places = typing.get_args(kind)
        if typing.get_origin(kind) is tuple and ... not in places and len(value) != len(places):
            raise OptionError(f"{name} must have {len(places)} values, not {len(value)}.")
        items = [_checked(f"Each of {name}", item, each) for each in value]
        return items if typing.get_origin(kind) is list else tuple(items)
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if wanted := type_fault(kind, value):
        raise OptionError(f"{name} must be {wanted}, not {value!r}.")
    return float(value) if kind is float else value


def _unknown(
    name: str, given: Given, settings: Collection[str], options: Collection[str], learner: str
) -> str:
    known = [*options, *settings]
    if given.file:
        fault = unknown_key(name, known)
    else:
        fault = (
            f"There is no flag --{name}. Did you mean --{nearest(name, known).replace('_', '-')}?"
        )
    return f"{fault} The settings of {learner} are: {', '.join(settings)}."
