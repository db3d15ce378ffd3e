"""What may vary: as it is written (`llm=1..64`), and as the axes of a search or a sweep."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from math import inf, prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from issue_sim import formatting
from issue_sim.errors import MAX_SLOTS, InputError, placing, quoted
from issue_sim.model import Model, parse_settings, schema
from issue_sim.results import Settings, Slots

MAX_SIZES = 100_000
MAX_SETTINGS = 200
AUTOSCALING = ("min", "max", "spare")

Vary = Mapping[str, Iterable[Any]]
Choice = tuple[int, ...]  # for each axis, a place in its values

_RANGE = re.compile(r"([0-9]{1,12})(?:\s*(?:\.{2,3}|-)\s*([0-9]{1,12})(?:\s*:\s*([0-9]{1,12}))?)?")
_QUOTA = re.compile(r"""ports\.(["']?)(.+)\1\.rates(?:\[([0-9]{1,9})\]|\.([0-9]{1,9}))\.limit""")


@dataclass(frozen=True)
class Axis:
    """Something that varies, under its `name` in a result's `slots` or `settings`.

    Its `kind` is a port's "size", one of its `AUTOSCALING` keys, the "quota" of its `rate` at that
    position, the "traffic", or any other model "key". But for those keys, the `values` go from the
    most strain on the ports to the least, and no place below the `floor` can meet the targets.
    """

    kind: str
    name: str
    port: str = ""
    values: Sequence[Any] = ()
    rate: int = 0
    floor: int = 0

    @classmethod
    def of_port(cls, port: str, kind: str, values: Sequence[int] = ()) -> "Axis":
        """The axis of a port's size, or of a key of its autoscaler."""
        return cls(kind, port if kind == "size" else f"ports.{port}.autoscale.{kind}", port, values)

    @classmethod
    def named(cls, model: Model, name: str) -> "Axis":
        """What a name in `vary` means, with no values yet. A port of that name comes first."""
        if name in model.ports:
            return cls.of_port(name, "size")
        for port in model.ports:
            if name == f"ports.{port}.slots":
                return cls.of_port(port, "size")
            for kind in AUTOSCALING:
                if name in (f"{port}.{kind}", f"ports.{port}.autoscale.{kind}"):
                    return cls.of_port(port, kind)
        if quota := _QUOTA.fullmatch(name):
            return cls("quota", name, quota[2], rate=int(quota[3] or quota[4]))
        is_key = name.split(".")[0] in schema.ModelFile.__struct_fields__
        return cls("key", name) if is_key else cls.of_port(name, "size")

    @property
    def top(self) -> int:
        """The last place."""
        return len(self.values) - 1

    def place_of(self, value: float) -> int:
        """The first place with this value or more, or else the last. The axis must rise."""
        return min(bisect_left(self.values, value), self.top)

    def places_in(self, share: float, place: int) -> int:
        """How many places, 1 or more, change the value at `place` by about that share."""
        if not self.top:
            return 1
        place = max(place, 1)
        spacing = abs(self.values[place] - self.values[place - 1])
        return max(1, int(share * self.values[place] / spacing))

    def thinned(self, share: float) -> "Axis":
        """The axis, which must rise, with its values at least that share apart."""
        places = [0]
        while places[-1] < self.top:
            following = self.place_of(self.values[places[-1]] * (1 + share))
            places.append(max(following, places[-1] + 1))
        return replace(self, values=[self.values[place] for place in places])

    def __str__(self) -> str:
        first, last = map(formatting.number, (self.values[0], self.values[-1]))
        return f"{formatting.key(self.name)} from {first} to {last}"


def sizes_in(axes: Sequence[Axis], choice: Choice) -> dict[str, int]:
    """The fixed sizes in a choice."""
    places = zip(axes, choice, strict=True)
    return {axis.name: axis.values[place] for axis, place in places if axis.kind == "size"}


def with_choice(model: Model, axes: Sequence[Axis], choice: Choice) -> tuple[Model, Settings]:
    """The model with this choice, and its settings other than sizes."""
    ports, settings = dict(model.ports), {}
    autoscalers: dict[str, dict[str, int]] = {}
    for axis, place in zip(axes, choice, strict=True):
        value = axis.values[place]
        if axis.kind in AUTOSCALING:
            autoscalers.setdefault(axis.port, {})[axis.kind] = value
        elif axis.kind != "size":
            settings[axis.name] = value
        if axis.kind == "quota":
            rates = list(ports[axis.port].rates)
            rates[axis.rate] = replace(rates[axis.rate], limit=value)
            ports[axis.port] = replace(ports[axis.port], rates=tuple(rates))
    for port, varied in autoscalers.items():
        policy = ports[port].autoscale
        assert policy is not None
        keys = {"min": policy.min, "max": policy.max, "spare": policy.spare, **varied}
        # A value above the `max` counts as the `max`, so that every choice can be played.
        keys = {key: min(value, keys["max"]) for key, value in keys.items()}
        policy = replace(policy, min=keys["min"], max=keys["max"], spare=keys["spare"])
        ports[port] = replace(ports[port], autoscale=policy, slots=policy.max)
        settings |= {Axis.of_port(port, key).name: keys[key] for key in ("min", "max", *varied)}
    model = replace(model, ports=ports).with_slots(sizes_in(axes, choice))
    return model.with_traffic(settings.get("traffic", 1)), settings


# From the values that a caller gives


def axes_in(model: Model, vary: Vary, fixed: Slots) -> list[Axis]:
    """An axis for each entry, with no value repeated. A size of None is unbounded, and last."""
    axes: dict[str, Axis] = {}
    for name, given in vary.items():
        axis = Axis.named(model, name)
        with placing(f"--vary {quoted(name)}"):
            if axis.kind == "size" and axis.port in fixed:
                raise InputError("a port cannot both be given a size and vary")
            if axis.name in axes:
                raise InputError(f"{quoted(axis.name)} is given twice")
            axes[axis.name] = replace(axis, values=_values(model, axis, given))
    return list(axes.values())


def _values(model: Model, axis: Axis, given: Iterable[Any]) -> Sequence[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"give a list or a range of values, not {quoted(given)}")
    values: Sequence[Any] = list(islice(given, MAX_SIZES + 1))
    if axis.kind == "quota" and isinstance(given, range) and given and given.step > 0:
        values = given  # It is bisected, so it may be long.
    elif not 1 <= len(values) <= MAX_SIZES:
        raise InputError(f"give from 1 to {MAX_SIZES:,} values or sizes to try")
    elif axis.kind == "key":
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        if not all(isinstance(value, int | float | str) for value in values):
            raise InputError("give numbers, or text such as '50ms'")
        values = list(dict.fromkeys(values))
    else:
        numbers = {_number(axis, value) for value in values}
        values = sorted(numbers, key=lambda number: inf if number is None else number)
    if axis.kind == "size":
        model.with_slots({axis.port: values[0]})  # The port must exist, and take a size.
    elif axis.kind == "quota":
        if axis.port not in model.ports or axis.rate >= len(model.ports[axis.port].rates):
            example = f"""'ports.{axis.port}.rates=[{{limit=1000, per="1m", unit="tokens"}}]'"""
            raise InputError(f"there is no such rate; give the port one, as in --set {example}")
        for value in (values[0], values[-1]):
            model.with_keys({axis.name: value})
    return values


def _number(axis: Axis, value: Any) -> float | None:
    least = 0 if axis.kind in ("min", "spare") else 1
    if isinstance(value, Integral) and (axis.kind == "quota" or least <= int(value) <= MAX_SLOTS):
        return int(value)
    if isinstance(value, Real) and axis.kind == "quota":
        return float(value)
    if value is None and axis.kind == "size":
        return None
    raise InputError(f"give whole numbers from {least} to {MAX_SLOTS:,}, not {quoted(value)}")


def combinations(model: Model, axes: Sequence[Axis]) -> list[tuple[Model, Settings]]:
    """The model with each combination of these keys. With none, it is the model alone."""
    names = [axis.name for axis in axes]
    if prod(len(axis.values) for axis in axes) > MAX_SETTINGS:
        cause = f"give {formatting.listed(names)} from 1 to {MAX_SETTINGS} combinations of values"
        raise InputError(cause, "--vary")
    values = product(*(axis.values for axis in axes))
    settings = [dict(zip(names, each, strict=True)) for each in values]
    try:
        return [(model.with_keys(each), each) for each in settings]
    except InputError as error:
        raise InputError(error.cause, (error.place or "").replace("--set", "--vary")) from None


# From the text of the command's flags


def parse_slots(texts: Iterable[str]) -> dict[str, int | None]:
    """Read the values of `--slots`, each `PORT=N` or `PORT=open`."""
    slots: dict[str, int | None] = {}
    for text in texts:
        with placing(f"--slots {quoted(text)}"):
            port, written = _name_and_values(text, slots, example="llm=8")
            slots[port], *others = _sizes(written)
            if others or slots[port] == 0:
                raise InputError("give one size of 1 or more; --vary takes several")
    return slots


def parse_vary(model: Model, texts: Iterable[str]) -> dict[str, Sequence[Any]]:
    """`PORT=SIZES` or `KEY=VALUES`. Sizes are such as `8`, `1..64`, `8..64:8` or `2,4,open`.

    Values are sizes too, or a list such as `10ms,50ms`.
    """
    vary: dict[str, Sequence[Any]] = {}
    for text in texts:
        with placing(f"--vary {quoted(text)}"):
            name, written = _name_and_values(text, vary, example="llm=1..64")
            if (kind := Axis.named(model, name).kind) not in ("key", "quota"):
                vary[name] = _sizes(written)
            elif kind == "quota" and ".." in written and "," not in written:
                vary[name] = _span(written)
            else:
                vary[name] = [each for part in written.split(",") for each in _settings(name, part)]
    return vary


def _name_and_values(text: str, seen: Iterable[str], example: str) -> tuple[str, str]:
    name, _, written = (part.strip() for part in text.rpartition("="))
    if not name:
        raise InputError(f"name a port and its slots, as in {example}")
    if name in seen:
        raise InputError(f"{quoted(name)} is given twice")
    return name, written


def _settings(key: str, written: str) -> Iterable[Any]:
    return _sizes(written) if ".." in written else parse_settings([f"{key}={written}"]).values()


def _sizes(written: str) -> list[int | None]:
    sizes: list[int | None] = []
    for part in written.split(","):
        sizes += [None] if part.strip().casefold() == "open" else _span(part)[: MAX_SIZES + 1]
        if len(sizes) > MAX_SIZES:
            raise InputError(f"more than {MAX_SIZES:,} sizes; take steps, as in 8..64:8")
    return sizes


def _span(text: str) -> range:
    if not (match := _RANGE.fullmatch(text.strip())):
        raise InputError(f"{quoted(text.strip())} is no whole number of slots, range or 'open'")
    low, high, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if high < low or not step:
        raise InputError("a range goes upward in steps of 1 or more, as in 8..64:8")
    return range(low, high + 1, step)
