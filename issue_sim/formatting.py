"""Numbers and names as people read them, the same in sentences, tables and pictures."""

import re
from collections.abc import Callable, Iterable, Mapping
from math import isinf

from issue_sim.results import Interval, Point, Target

_MOST_NAMED = 5
# Control characters, halves of surrogate pairs, and marks that reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def duration(seconds: float) -> str:
    """A time to about three figures: `250ms`, `12.3s`, `19m 04s`, `2h 05m`, `3d 04h`."""
    if isinf(seconds):
        return "never"
    if seconds < 0:
        return f"-{duration(-seconds)}"
    if seconds == 0:
        return "0s"
    for below, scale, unit in (
        (0.9995e-6, 1e9, "ns"),
        (0.9995e-3, 1e6, "us"),
        (0.9995, 1e3, "ms"),
    ):
        if seconds < below:
            return f"{seconds * scale:.3g}{unit}"
    if seconds < 59.95:
        return f"{seconds:.3g}s"
    if round(seconds) < 3600:
        return _two_units(round(seconds), 60, "m", "s")
    if round(seconds / 60) < 48 * 60:
        return _two_units(round(seconds / 60), 60, "h", "m")
    return _two_units(round(seconds / 3600), 24, "d", "h")


def _two_units(amount: int, ratio: int, large: str, small: str) -> str:
    whole, rest = divmod(amount, ratio)
    return f"{whole}{large} {rest:02}{small}" if rest else f"{whole}{large}"


def span(interval: Interval | None) -> str:
    """An interval of times, if there is one."""
    if interval is None:
        return ""
    low, high = map(duration, interval)
    return f"{low} to unknown" if isinf(interval[1]) else f"{low} to {high}"


def percent(share: float | None) -> str:
    """A share, if there is one. It is never rounded to none or all when it is neither."""
    if share is None:
        return ""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1 - 1e-9:
        return ">99.9%"
    near_an_end = 0 < share < 0.0995 or 0.99 < share < 1 - 1e-9
    return f"{share:.1%}" if near_an_end else f"{share:,.0%}"


def number(amount: float) -> str:
    """An amount with thousands marked, and no more decimals than it has."""
    return f"{amount:,.10g}"


def cost(amount: float) -> str:
    """A cost in the model's own currency. Unbounded slots have none."""
    if isinf(amount):
        return ""
    if amount >= 1000:
        return f"{amount:,.0f}"
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:#.3g}"


def size(slots: int | None) -> str:
    """A port's size, for a table."""
    return "open" if slots is None else f"{slots:,}"


def counted(count: int, noun: str) -> str:
    """`1 slot`, `2,000 runs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[str]) -> str:
    """`a`, `a and b`, `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def shortened(label: str, longest: int = 40) -> str:
    """The label without its middle, if it is long. Its end often tells it from its siblings."""
    if len(label) <= longest:
        return label
    tail = (longest - 3) // 2
    return f"{label[: longest - 3 - tail]}...{label[-tail:]}"


def printable(text: str, escape: Callable[[str], str] = lambda char: ascii(char)[1:-1]) -> str:
    """The text with whatever a terminal would act on spelled out, by default as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda found: escape(found[0]), text)


def rate(limit: float, per: float, unit: str | None) -> str:
    """`200,000 tokens per 1m`."""
    return f"{number(limit)} {unit or 'issues'} per {duration(per)}"


def sizes(slots: Mapping[str, int | None], slot: Mapping[str, str] | None = None) -> str:
    """`12 slots on linux and 3 GPUs on gpu`. `slot` says what one is, by port."""
    parts = []
    for port, count in slots.items():
        noun = (slot or {}).get(port, "slot")
        amount = f"unbounded {noun}s" if count is None else counted(count, noun)
        parts.append(f"{amount} on {port}")
    return listed(parts)


def statistic(target: Target) -> str:
    """`the p95`, `the mean of chat`, `the share shed of small in chat`."""
    whose = " in ".join(filter(None, (target.tenant, target.workload)))
    name = "share shed" if target.statistic == "shed" else target.statistic
    if target.wait:
        name += f" wait on {target.port}" if target.port else " wait"
    return f"the {name} of {whose}" if whose else f"the {name}"


def figure(target: Target, value: float) -> str:
    """A value of the target's statistic."""
    return percent(value) if target.statistic == "shed" else duration(value)


def figure_span(target: Target, interval: Interval | None) -> str:
    """An interval of the target's statistic, if there is one."""
    if interval is None or target.statistic != "shed":
        return span(interval)
    return " to ".join(map(percent, interval))


def likelihood(chance: float | None) -> str:
    """A chance, if there is one, with no more precision than a simulation can give it."""
    if chance is None:
        return ""
    return "over 99%" if chance > 0.99 else "under 1%" if chance < 0.01 else f"{chance:.0%}"


def key(name: str) -> str:
    """A model key, with a pool's bound as `linux.min`."""
    return re.sub(r"^ports\.(.*)\.autoscale(\.min|\.max|\.spare)$", r"\1\2", name)


def choice(
    slots: Mapping[str, int | None],
    settings: Mapping[str, object],
    slot: Mapping[str, str] | None = None,
) -> str:
    """`12 slots on linux with window=64`."""
    keys = [f"{key(name)}={value}" for name, value in settings.items()]
    parts = [sizes(slots, slot) if slots else "", listed(keys) if keys else ""]
    return " with ".join(filter(None, parts))


def chosen(point: Point) -> str:
    """A point's choice of sizes and settings."""
    return choice(point.slots, point.settings, point.slot)


def some_of(names: Iterable[str]) -> str:
    """The first few names, and how many more."""
    shown = [shortened(name) for name in names]
    if len(shown) > _MOST_NAMED:
        shown[_MOST_NAMED:] = [counted(len(shown) - _MOST_NAMED, "other")]
    return listed(shown)
