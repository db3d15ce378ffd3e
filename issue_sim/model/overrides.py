"""`--set KEY=VALUE`: a model with some of its keys changed."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from issue_sim.errors import InputError, quoted, unknown
from issue_sim.model import schema
from issue_sim.model.building import from_dict, ports_from
from issue_sim.model.files import parse_toml
from issue_sim.model.parts import Model
from issue_sim.model.quantities import factor
from issue_sim.model.validation import validate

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


def with_keys(model: Model, settings: Mapping[str, Any]) -> Model:
    """The model with these dotted keys set or, by None, removed.

    Its traffic stays as it is, and so does each port that no key names.
    """
    if not settings:
        return model
    data = _keys_of(model)
    paths = {key: _path(key) for key in settings}
    try:
        for key, path in paths.items():
            if model.source is None and path[0] not in ("ports", "scale"):
                cause = "recorded runs take only 'ports' and 'scale'; 'fit' makes a model of them"
                raise InputError(cause, key)
            _drop_other_sizes(data, path, settings[key])
            _set(data, path, settings[key], key)
        changed = from_dict(data) if model.source else _replayed(model, data)
    except InputError as error:
        raise InputError(error.cause, f"--set {error.place or ''}".strip()) from None
    named = {path[1] if path[1:] else None for path in paths.values() if path[0] == "ports"}
    ports = {
        name: port if named & {name, None} else model.ports.get(name, port)
        for name, port in changed.ports.items()
    }
    changed = replace(changed, name=changed.name or model.name, ports=ports)
    return changed.with_traffic(model.traffic) if model.source else changed


def _keys_of(model: Model) -> dict[str, Any]:
    """The keys that it was made from or given since, with each fixed size as it is now."""
    keys: dict[str, Any] = msgspec.to_builtins(model.source or model.overrides)
    ports = keys["ports"] = keys.get("ports") or {}
    for name, port in model.ports.items():
        if (name in ports or not model.source) and not (port.schedule or port.autoscale):
            fixed = {"slots": port.slots, "period": None, "autoscale": None}
            ports[name] = ports.get(name, {}) | fixed
    return keys


def _replayed(model: Model, data: Mapping[str, Any]) -> Model:
    file = validate(data, schema.ModelFile)
    ports = dict(model.ports)
    for name, port in ports_from(file).items():
        if name not in ports:
            raise InputError(unknown("port", name, ports), "ports")
        ports[name] = replace(port, overhead_ns=port.overhead_ns or ports[name].overhead_ns)
    workloads = model.workloads
    if file.scale is not None:
        workloads = tuple(replace(each, scale=factor(file.scale, "scale")) for each in workloads)
    priced = model.priced or any(port.price is not None for port in file.ports.values())
    return replace(model, ports=ports, workloads=workloads, priced=priced, overrides=data)


def _path(key: str) -> list[str]:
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
