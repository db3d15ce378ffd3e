"""A history as the table `recorded` of a model file, which then loads as the same replay.

Its one key, `runs`, is a NumPy archive, compressed and in Base64. The archive has the history's
columns, and all the rest of it as JSON. Fields are stored by name or, in a named tuple, by place,
so a new one needs a default and goes last.
"""

import json
import zlib
from base64 import b64decode, encodebytes
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np

from issue_sim.errors import InputError
from issue_sim.history.records import Detail, History
from issue_sim.history.replay import Replay, replay
from issue_sim.model.model import model_file
from issue_sim.model.script import Effect, Try
from issue_spec.limits import Terms

_MOST_BYTES = 2**31
_DAMAGED = (zlib.error, BadZipFile, EOFError, ValueError, TypeError, LookupError, RecursionError)


def to_keys(model: Replay) -> dict[str, Any]:
    """The plain data of a model file that keeps the recorded runs."""
    given = model.keys.get("ports", {})
    ports = {
        name: ({"slots": port.slots} if port.slots else {}) | given.get(name, {})
        for name, port in model.ports.items()
        if not port.built_in
    }
    name, recorded = {"name": model.name} if model.name else {}, {"runs": _packed(model.history)}
    return {"format": 1, **name, **model.keys, "ports": ports, "recorded": recorded}


def from_keys(data: Mapping[str, Any]) -> Replay:
    """The inverse of `to_keys`. Raises `InputError`."""
    name = model_file({key: data[key] for key in ("format", "name") if key in data}).name
    if not isinstance(recorded := data["recorded"], Mapping) or recorded.keys() != {"runs"}:
        raise InputError(
            "this holds only the `runs` that 'fit' wrote; put keys above it", "recorded"
        )
    try:
        history = replace(_unpacked(recorded["runs"]), name=name or "recorded")
    except _DAMAGED:
        cause = "these runs are damaged or edited; change them under 'ops', or run 'fit' again"
        raise InputError(cause, "recorded") from None
    return replay(history).with_file_keys({key: data[key] for key in data if key != "recorded"})


def _packed(history: History) -> str:
    columns, terms = list[Any](), dict[Terms, int]()

    def number(column: Any) -> int:
        columns.append(column)
        return len(columns) - 1

    details = [
        (row, terms.setdefault(detail.terms, len(terms)), detail[1:])
        for row, detail in history.details.items()
    ]
    rest = msgspec.to_builtins(
        (replace(history, details={}), list(terms), details), enc_hook=number
    )
    np.savez(archive := BytesIO(), *columns, rest=json.dumps(rest).encode())
    return encodebytes(zlib.compress(archive.getvalue(), 1)).decode()


def _unpacked(text: str) -> History:
    archive = np.load(BytesIO(zlib.decompressobj().decompress(b64decode(text), _MOST_BYTES)))
    fields, terms, rows = json.loads(archive["rest"].item())
    read = partial(msgspec.convert, dec_hook=lambda _, n: archive[f"arr_{n}"], str_keys=True)
    kinds = History.__annotations__ | {"details": dict}  # msgspec cannot follow an effect's type.
    history = History(**{name: read(value, kinds[name]) for name, value in fields.items()})
    terms, details = msgspec.convert(terms, list[Terms]), {}
    for row, number, rest in rows:
        detail = Detail(terms[number], *rest)
        effects, undo = tuple(map(_effect, detail.effects)), detail.undo and _effect(detail.undo)
        details[row] = detail._replace(effects=effects, undo=undo)
    return replace(history, details=details)


def _effect(values: Any) -> Effect:
    effect = Effect(*values)
    return effect._replace(compensations=tuple(Try(*each) for each in effect.compensations))
