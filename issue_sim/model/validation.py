"""A model's keys: changed by `--set`, and made typed structs, with the place of any error."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec

from issue_sim.errors import InputError, quoted, quoted_list, unknown
from issue_sim.model.files import parse_toml

T = TypeVar("T")
Written = TypeVar("Written")

_TYPE_NAMES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}


def validate(data: object, kind: type[T]) -> T:
    """`data` as a `kind`. A number or a truth value may come in quotes.

    A class that msgspec does not know makes its instance with `read`.
    """
    try:
        return msgspec.convert(data, kind, strict=False, dec_hook=_read)
    except (msgspec.ValidationError, UnicodeError, InputError) as error:
        # msgspec's own path leaves out the names of ops and ports, so look for the part at fault.
        for place, part, wanted in _parts(data, _choices(kind)):
            try:
                validate(part, wanted)
            except InputError as inner:
                raise under(place, inner) from None
        if isinstance(error, InputError):
            raise
        raise InputError(_in_words(str(error), data, _choices(kind))) from None


def _read(kind: Any, value: object) -> object:
    return kind.read(value)


def place_of(table: str, key: object) -> str:
    """The dotted place of `key` in `table`, as TOML would write it."""
    name = key if isinstance(key, str) and re.fullmatch(r"[\w-]{1,60}", key) else quoted(key)
    return f"{table}.{name}" if table else name


def under(table: str, error: InputError) -> InputError:
    """The error, with `table` put before its place."""
    place = error.place or ""
    return InputError(error.cause, table + (place if place[:1] in ("", "[") else f".{place}"))


def read_at(place: str, read: Callable[[Written], T], written: Written) -> T:
    """`read(written)`, with `place` put before that of an error."""
    try:
        return read(written)
    except InputError as error:
        raise under(place, error) from None


def each_entry(
    table: str, entries: Mapping[str, Written], build: Callable[[str, Written], T]
) -> dict[str, T]:
    """Build each entry of a table, and put the entry's place before that of an error."""
    built = {}
    for name, entry in entries.items():
        try:
            built[name] = build(name, entry)
        except InputError as error:
            raise under(place_of(table, name), error) from None
    return built


def _choices(kind: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(kind) is Annotated:
        return _choices(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [choice for member in get_args(kind) for choice in _choices(member)]
    return [kind]


def _parts(value: object, choices: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    """The place of each part of a table or list, the part, and the type that it should have."""
    structs = [each for each in choices if isinstance(each, msgspec.StructMeta)]
    if structs and isinstance(value, Mapping):
        yield from _fields(value, structs)
    for choice in choices:
        origin, arguments = get_origin(choice), get_args(choice)
        if origin is dict and isinstance(value, Mapping):
            for key, item in value.items():
                yield place_of("", key), key, arguments[0]
                yield place_of("", key), item, arguments[1]
        elif origin in (list, tuple) and isinstance(value, list | tuple):
            for index, item in enumerate(value):
                yield f"[{index}]", item, arguments[0]


def _fields(table: Mapping[Any, Any], structs: list[Any]) -> Iterator[tuple[str, Any, Any]]:
    struct, config = structs[0], structs[0].__struct_config__
    if tag := config.tag_field:
        by_tag = {each.__struct_config__.tag: each for each in structs}
        if tag not in table:
            raise InputError(f"the key {tag!r} is missing; it is one of {quoted_list(by_tag)}")
        if not isinstance(table[tag], str) or table[tag] not in by_tag:
            raise InputError(unknown(tag, str(table[tag]), by_tag), tag)
        struct = by_tag[table[tag]]
    fields = {field.encode_name: field for field in msgspec.structs.fields(struct)}
    for key in table:
        if config.forbid_unknown_fields and key not in fields and key != tag:
            raise InputError(unknown("key", str(key), fields), place_of("", key))
    for key, field in fields.items():
        if key in table:
            yield place_of("", key), table[key], field.type
        elif field.required:
            raise InputError(f"the key {key!r} is missing")


def _in_words(message: str, value: Any, choices: list[Any]) -> str:
    """A message of msgspec's, such as "Expected `int | null` >= 1", for people."""
    if literals := [each for each in choices if get_origin(each) is Literal]:
        return unknown("value", str(value), map(str, get_args(literals[0])))
    if datetime in choices:
        return f"expected a date such as 2025-03-01T09:30:00Z, not {quoted(value)}"
    if not (expected := re.match(r"Expected `(.*?)`([^,]*)", message)):
        return f"{quoted(value)} cannot be used: {message}"
    types = (_TYPE_NAMES[name] for name in expected[1].split(" | ") if name in _TYPE_NAMES)
    found = f"one of length {len(value):,}" if "length" in message else quoted(value)
    return f"expected {' or '.join(types)}{expected[2]}, not {found}"


_STEP = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|\[(\d{1,9})\]|([^.\["']+))\s*\.?""")
_SETTING = re.compile(r"""((?:"[^"]*"|'[^']*'|[^="'])+)=(.*)""", re.DOTALL)
_NAMED = {"ops": "op", "ports": "port", "workloads": "workload"}


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """Each `KEY=VALUE`. A value is written as in TOML, but text needs no quotes."""
    settings = {}
    for text in texts:
        if not (match := _SETTING.fullmatch(text)):
            raise InputError("write KEY=VALUE, as in ops.test.count=12", f"--set {quoted(text)}")
        key, written = match[1].strip(), match[2].strip()
        value: Any = written or None
        try:
            value = parse_toml(f"value = {written}")["value"]
        except InputError as error:
            if written.startswith(("[", "{")):
                raise InputError(error.cause, f"--set {quoted(key)}") from None
        # To TOML, 1:30:00 is no value but 01:30:00 is a time of day.
        settings[key] = written if hasattr(value, "isoformat") else value
    return settings


def set_keys(data: dict[str, Any], settings: Mapping[str, Any]) -> list[list[str]]:
    """Set these dotted keys or, by None, remove them. Return the steps of each key."""
    paths = [key_path(key) for key in settings]
    with blaming_set():
        for path, (key, value) in zip(paths, settings.items(), strict=True):
            _drop_other_sizes(data, path, value)
            _set(data, path, value, key)
    return paths


@contextmanager
def blaming_set() -> Iterator[None]:
    """Put the flag before the place of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, f"--set {error.place or ''}".strip()) from None


def key_path(key: str) -> list[str]:
    """The steps of a dotted key."""
    steps = list(_STEP.finditer(key))
    if not steps or "".join(step[0] for step in steps) != key:
        raise InputError("write a key as in ops.test.count", f"--set {quoted(key)}")
    return [step[step.lastindex or 0].strip() for step in steps]


def _drop_other_sizes(data: dict[str, Any], path: list[str], value: Any) -> None:
    """New `slots` replace an autoscaler, which would override them. One size ends a schedule."""
    if len(path) == 3 and path[0] == "ports" and path[2] == "slots":
        ports = data.get("ports")
        if isinstance(ports, dict) and isinstance(port := ports.get(path[1]), dict):
            port.pop("autoscale", None)
            if not isinstance(value, list):
                port.pop("period", None)


def _set(data: dict[str, Any], path: list[str], value: Any, key: str) -> None:
    inner: Any = data
    for depth, step in enumerate(path):
        last = depth == len(path) - 1
        at: Any = step
        if isinstance(inner, list):
            if not (step.isdecimal() and len(step) < 10 and int(step) < len(inner)):
                raise InputError(f"the list has the positions 0 to {len(inner) - 1} only", key)
            at = int(step)
        elif not isinstance(inner, dict):
            raise InputError(f"{quoted(path[depth - 1])} is one value, and has no keys", key)
        elif step not in inner and depth and path[depth - 1] in _NAMED and not last:
            raise InputError(unknown(_NAMED[path[depth - 1]], step, inner), key)
        if last and value is None:
            with suppress(KeyError):
                del inner[at]
        elif last:
            inner[at] = value
        else:
            below = inner[at] if isinstance(inner, list) else inner.get(at)
            below = list(below) if isinstance(below, tuple) else below
            inner[at] = inner = {} if below is None else below
