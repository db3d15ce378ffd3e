"""Where two lists of events differ, and the steps that led there, in words."""

from collections.abc import Sequence

from issue_sim.conformance.reference.steps import Event, Step

_ORDER_OF_KIND = {
    **dict.fromkeys(("issued", "batch"), "issues"),
    **dict.fromkeys(("retired", "faulted", "squashed"), "settlements"),
    **dict.fromkeys(("prepare", "commit", "compensate"), "journal"),
}
_RULES_OF_ORDER = {
    "issues": "issuing (I, L and K)",
    "settlements": "settling (S and B)",
    "journal": "the journal (J and U)",
    "status": "the end of a run (S6 to S8, and P)",
}


def differences(expected: list[Event], observed: list[Event]) -> list[tuple[str, str]]:
    """For each order that differs, the rules that fix it and both versions."""
    wanted, got = _orders(expected), _orders(observed)
    return [
        (
            _RULES_OF_ORDER[order.split()[0]],
            f"  {order}, expected: {_describe(wanted.get(order, []))}\n"
            f"  {order}, but seen: {_describe(got.get(order, []))}",
        )
        for order in wanted | got
        if wanted.get(order) != got.get(order)
    ]


def describe_steps(transcript: Sequence[tuple[Step, list[Event]]]) -> str:
    """Each step as code, with its events."""
    lines = []
    for number, (step, events) in enumerate(transcript, 1):
        lines.append(f"{number:3}. {step}")
        if events:
            lines.append(f"       -> {_describe(events)}")
    return "\n".join(lines)


def _orders(events: list[Event]) -> dict[str, list[Event]]:
    """Issues have one order across all runs. The rules fix the other orders within a run only."""
    orders: dict[str, list[Event]] = {}
    for event in events:
        order = _ORDER_OF_KIND.get(event.kind, "status")
        name = order if order == "issues" else f"{order} of run {event.run}"
        orders.setdefault(name, []).append(event)
    return orders


def _describe(events: list[Event]) -> str:
    def one(event: Event) -> str:
        subject = f"{event.run}/{event.name}" if event.name else f"run {event.run}"
        if event.kind == "batch":
            subject = f"of {event.name}"
        detail = f" ({' '.join(event.detail)})" if event.detail else ""
        return f"{event.kind} {subject}{detail}" + (f" at {event.at}" if event.at else "")

    return ", ".join(map(one, events)) or "nothing"
