"""A history as the table `recorded` of a model file, which then loads as the same replay."""

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any
from zlib import crc32

import msgspec
import numpy as np
from msgspec import Meta

from issue_sim.errors import InputError
from issue_sim.history.assembling import history_of, jobs_of, runs_of
from issue_sim.history.records import (
    FINDINGS,
    UNKNOWN,
    History,
    JobColumns,
    JobDetail,
    Pool,
    RunColumns,
    RunSettings,
    Words,
)
from issue_sim.history.replay import Replay, replay
from issue_sim.model import Ints
from issue_sim.model.model import model_file
from issue_sim.model.schema import Stage
from issue_sim.model.script import Effect, Try
from issue_sim.model.validation import under, validate
from issue_spec.limits import PLAIN

_ON_A_LINE = 20
_NO_TIME = "?"

_StoredEffect = tuple[int, int, Stage | None, list[tuple[int, bool]]]


class _StoredColumn(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Whole numbers in text, which is far quicker to parse than a list. One stands for all rows.

    Each is an index into any `texts`, or else counts so many `unit`s past `origin`.
    """

    values: str
    texts: list[str] | None = None
    origin: Annotated[int, Meta(ge=-(2**62), le=2**62)] = 0
    unit: Annotated[int, Meta(ge=1, le=2**62)] = 1


class _Recorded(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """`extras` is JSON, for what only some jobs and runs have."""

    count: Annotated[int, Meta(ge=1, le=20_000_000)]
    jobs: dict[str, _StoredColumn]
    runs: dict[str, _StoredColumn]
    deps: str
    extras: str
    spend: dict[str, str] = {}
    alone: bool = False
    notes: list[str] = []
    checksum: int = 0


class _Extras(msgspec.Struct):
    pools: dict[str, Pool]
    other_pools: dict[int, tuple[str, ...]]
    details: dict[int, dict[str, Any]]
    settings: dict[int, dict[str, Any]]


def to_keys(model: Replay) -> dict[str, Any]:
    """The plain data of a model file that keeps the recorded runs."""
    history = model.history
    extras = _Extras(
        dict(history.pools),
        dict(history.other_pools),
        {row: _detail_keys(detail) for row, detail in history.details.items()},
        {run: _changed(settings) for run, settings in history.settings.items()},
    )
    recorded = _Recorded(
        len(history.jobs),
        _columns(history.jobs),
        _columns(history.runs),
        _lines(history.deps.T.ravel().tolist()),
        json.dumps(msgspec.to_builtins(extras), separators=(",", ":")),
        {unit: _lines(amounts.tolist()) for unit, amounts in history.spend.items()},
        history.alone,
        list(history.notes),
    )
    recorded.checksum = _checksum(recorded)
    ports = {
        name: ({"slots": port.slots} if port.slots else {})
        | model.keys.get("ports", {}).get(name, {})
        for name, port in model.ports.items()
        if not port.built_in
    }
    name = {"name": model.name} if model.name else {}
    written = msgspec.to_builtins(recorded)
    return {"format": 1, **name, **model.keys, "ports": ports, "recorded": written}


def from_keys(data: Mapping[str, Any]) -> Replay:
    """The inverse of `to_keys`. Raises `InputError`."""
    keys = {key: value for key, value in data.items() if key != "recorded"}
    model_file({key: keys[key] for key in ("format", "name") if key in keys})
    try:
        history = _history(validate(data["recorded"], _Recorded), keys.get("name") or "recorded")
    except InputError as error:
        raise under("recorded", error) from None
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise InputError(f"these runs are damaged ({error}); run 'fit' again", "recorded") from None
    return replay(history).with_file_keys(keys)


def _lines(numbers: list[Any]) -> str:
    words = [_NO_TIME if number is None else repr(number) for number in numbers]
    return "\n".join(" ".join(words[n : n + _ON_A_LINE]) for n in range(0, len(words), _ON_A_LINE))


def _columns(table: JobColumns | RunColumns) -> dict[str, _StoredColumn]:
    names = (each.name for each in fields(table) if each.name not in FINDINGS)
    return {name: _column(getattr(table, name)) for name in names}


def _column(column: Ints | Words) -> _StoredColumn:
    if isinstance(column, Words):
        used, codes = np.unique(column.codes, return_inverse=True)
        return _StoredColumn(_lines(_one_if_alike(codes)), [column.texts[n] for n in used])
    known = column != UNKNOWN
    origin = int(column[known].min()) if known.any() else 0
    unit = int(np.gcd.reduce(column[known] - origin)) or 1
    counts = _one_if_alike(np.where(known, (column - origin) // unit, -1))
    return _StoredColumn(_lines([None if n < 0 else n for n in counts]), None, origin, unit)


def _one_if_alike(numbers: Ints) -> list[int]:
    return list(numbers[: None if np.ptp(numbers) else 1].tolist())


def _changed(values: JobDetail | RunSettings) -> dict[str, Any]:
    usual = values._field_defaults
    return {name: value for name, value in values._asdict().items() if value != usual[name]}


def _detail_keys(detail: JobDetail) -> dict[str, Any]:
    keys = _changed(detail)
    if "terms" in keys:
        own, plain = msgspec.to_builtins((detail.terms, PLAIN))
        keys["terms"] = {name: own[name] for name in own if own[name] != plain[name]}
    if detail.effects:
        keys["effects"] = list(map(_effect_keys, detail.effects))
    return keys | {"undo": _effect_keys(detail.undo)} if detail.undo else keys


def _effect_keys(effect: Effect) -> _StoredEffect:
    undoing = [(each.duration_ns, each.fails) for each in effect.compensations]
    return effect.prepare_ns, effect.commit_ns, effect.fails, undoing


def _detail(keys: dict[str, Any]) -> JobDetail:
    def effect(written: Any) -> Effect:
        prepare_ns, commit_ns, fails, undoing = msgspec.convert(written, _StoredEffect)
        return Effect(prepare_ns, commit_ns, 0, fails, tuple(Try(*each) for each in undoing))

    effects, undo = tuple(map(effect, keys.pop("effects", ()))), keys.pop("undo", None)
    return JobDetail(**_checked(keys, JobDetail), effects=effects, undo=undo and effect(undo))


def _checked(keys: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {name: msgspec.convert(keys[name], kind.__annotations__[name]) for name in keys}


def _read(column: _StoredColumn, count: int) -> Any:
    words = column.values.split()
    known = np.array([word != _NO_TIME for word in words], bool)
    values = np.array([word if word != _NO_TIME else "0" for word in words], np.int64)
    values = np.broadcast_to(np.where(known, values * column.unit + column.origin, UNKNOWN), count)
    return values if column.texts is None else Words(values, column.texts)


def _history(recorded: _Recorded, name: str) -> History:
    if recorded.checksum != _checksum(recorded):
        raise InputError(
            "these runs have been edited; change them with keys under 'ops', or run 'fit' again"
        )
    jobs = jobs_of(**{key: _read(column, recorded.count) for key, column in recorded.jobs.items()})
    count = int(jobs.run.max()) + 1
    runs = runs_of(jobs, **{key: _read(column, count) for key, column in recorded.runs.items()})
    extras = msgspec.convert(json.loads(recorded.extras), _Extras, str_keys=True)
    return history_of(
        name,
        jobs,
        runs,
        deps=np.array(recorded.deps.split(), np.int64),
        pools=extras.pools,
        ordered=True,
        spend={unit: np.array(text.split(), float) for unit, text in recorded.spend.items()},
        other_pools=extras.other_pools,
        details={row: _detail(keys) for row, keys in extras.details.items()},
        settings={n: RunSettings(**_checked(k, RunSettings)) for n, k in extras.settings.items()},
        alone=recorded.alone,
        notes=tuple(recorded.notes),
    )


def _checksum(recorded: _Recorded) -> int:
    """Of all but the notes and the names, whatever an editor does to white space."""
    columns = [table[name] for table in (recorded.jobs, recorded.runs) for name in sorted(table)]
    parts = [f"{each.values} {each.origin} {each.unit} {len(each.texts or ())}" for each in columns]
    parts += [str(recorded.count), recorded.deps, recorded.extras, *sorted(recorded.spend.values())]
    return crc32("".join("".join(parts).split()).encode())
