"""Random ports, graphs and models. Numbers are few and small, so that ties are common.

The first option of a choice is always the plainest, since that is what Hypothesis shrinks towards.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from random import Random
from typing import Any, Literal, TypeVar

from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.steps import OPEN, AddPort, BatchPlan, OpPlan, RatePlan, Rules

T = TypeVar("T")

LABELS = "abcdefg"
SOMETIMES = (False, False, False, True)

_RAISES: Literal["raises"] = "raises"
_SPENDS: tuple[dict[str, int] | Literal["raises"] | None, ...] = (
    *[None] * 10,
    *[{"tokens": amount} for amount in (1, 2, 2, 3, 3, 4, 5)],
    {"tokens": 2, "pages": 9},
    {"tokens": 0, "pages": 1},
    "raises",
)
_FAN_OUTS: tuple[Literal["strict", "tolerant"] | None, ...] = (*[None] * 5, "strict", "tolerant")
_BATCHES = (BatchPlan(2, 1), BatchPlan(2, 1), BatchPlan(3, 2), BatchPlan(4, 0))
# These options are each listed under the rules that they need.
_PORTS: dict[Rules, Sequence[str]] = {Rules.BASIC: ("p", "pq"), Rules.SEVERAL_PORTS: ("pq", "pqr")}
_ON_FAULT: dict[Rules, Sequence[steps.OnFault]] = {
    Rules.BASIC: ("squash",),
    Rules.HALT: ("squash", "halt"),
    Rules.CANCEL: ("cancel",),
    Rules.SUSPEND: ("suspend",),
}
_RATES: dict[Rules, Sequence[tuple[RatePlan, ...]]] = {
    Rules.BASIC: [(), (), (), (RatePlan(1, 2),), (RatePlan(2, 3),), (RatePlan(4, 2, "tokens"),)],
    Rules.RATES: [(RatePlan(3, 4), RatePlan(5, 3, "tokens"))],
    Rules.RESERVES: [(RatePlan(2, 2, reserve=0.5),), (RatePlan(6, 3, "tokens", 0.5),)],
    Rules.BUCKETS: [
        (RatePlan(1, 2, burst=2),),
        (RatePlan(3, 4, burst=1),),
        (RatePlan(3, 2, "tokens", burst=5),),
        (RatePlan(2, 3, "tokens", burst=6), RatePlan(3, 2, "tokens", burst=4), RatePlan(3, 4)),
    ],
    Rules.BUCKETS | Rules.RESERVES: [(RatePlan(1, 1, "tokens", 0.25, burst=6),)],
}


class Chooser:
    """Makes the choices that `rules` allow.

    In a `crowded` case all graphs are wide, on one port and with one `batch`, as keys seldom
    compete otherwise, and groups seldom fill.
    """

    def __init__(self, random: Random, rules: Rules, may_crowd: bool = False) -> None:
        self.pick, self.rules = random.choice, rules
        competes = may_crowd and bool(rules & (Rules.KEYS | Rules.BATCHES))
        self.crowded = competes and self.pick((False, False, True))
        self.batch = self.batch_plan((None, None, *_BATCHES)) if self.crowded else None

    def batch_plan(self, options: Sequence[BatchPlan | None]) -> BatchPlan | None:
        batch = self.under(Rules.BATCHES, options)
        return batch and replace(batch, max_tokens=self.under(Rules.BATCH_CAPS, (None, 4)))

    def under(self, needed: Rules, options: Sequence[T]) -> T:
        """Any of the options if the back end follows the `needed` rules, else the first."""
        return self.pick(options) if needed in self.rules else options[0]

    def among(self, options: dict[Rules, Sequence[T]]) -> T:
        """Any option whose rules the back end follows."""
        allowed = [one for rules in options if rules in self.rules for one in options[rules]]
        return self.pick(allowed)

    def rates(self) -> tuple[RatePlan, ...]:
        return self.among(_RATES)

    def ports(self) -> list[AddPort]:
        return [
            AddPort(
                name,
                self.pick((1, 2, 2, 3, 3, 4)),
                self.rates() if Rules.RATES in self.rules else (),
                per_key=self.under(Rules.KEYS, (None, None, None, 1, 2, 2)),
                max_pending=self.under(Rules.SHEDDING, (None, None, None, 1, 1, 2)),
            )
            for name in self.among(_PORTS)
        ] + [AddPort(OPEN, None)]

    def start(self, run: int, ports: Sequence[str]) -> steps.Start:
        return steps.Start(
            run,
            self.graph(ports),
            self.among(_ON_FAULT),
            self.under(Rules.WINDOWS, (None, None, None, 1, 2, 3)),
            self.under(Rules.ABORT, (*[False] * 15, True)),
            key=self.under(Rules.KEYS, (None, "x", "x", "y", "z")),
            deadline=self.under(Rules.DEADLINES, (*[None] * 6, 1, 2, 4)),
            undo=self.undo_policy() if self.under(Rules.UNDO_POLICY, (False, True)) else None,
        )

    def undo_policy(self) -> steps.UndoPlan:
        parallel, attempts = self.pick((False, True, True)), self.pick((1, 1, 2, 3))
        backoff = self.pick((0, 1)) if attempts > 1 else 0
        return steps.UndoPlan(parallel, attempts, backoff, self.pick((None, None, 1, 2)))

    def graph(self, ports: Sequence[str]) -> tuple[OpPlan, ...]:
        """Ops need only earlier ones, but are listed in any order (G3). A dep may repeat."""
        listed: list[OpPlan] = []
        # In a graph that has a batch, most ops share it, or groups would seldom fill.
        batch = self.batch if self.crowded else self.batch_plan((*[None] * 7, *_BATCHES))
        for count, label in enumerate(LABELS):
            if count and not self.crowded and not self.pick((False, *[True] * 5)):
                break
            if self.crowded:  # All need "a", which waits for no port.
                op = self.op(label, "a", ports[:1]) if count else OpPlan("a", OPEN, items=2)
                op = replace(op, deps=("a",)) if count else op
            else:
                op = self.op(label, LABELS[:count], ports)
            if batch and op.deps and not self.pick(SOMETIMES):
                op = self.batched(op, batch, ports[0])
            fallbacks = self.fallbacks(op, LABELS[:count], ports)
            op = replace(op, fallback=fallbacks[0].label) if fallbacks else op
            listed.insert(self.pick((count, count, *range(count))), op)
            listed += fallbacks
        return tuple(listed)

    def op(self, label: str, earlier: Sequence[str], ports: Sequence[str]) -> OpPlan:
        wanted = self.pick((0, 0, 1, 1, 2, 3)) if earlier else 0
        deps = tuple(self.pick(earlier) for _ in range(wanted))
        attempts = self.under(Rules.RETRIES, (1, 1, 2, 3))
        op = OpPlan(
            label,
            self.pick((ports[0], *ports)),
            deps,
            priority=self.under(Rules.PRIORITIES, (0, 0, 0, 0, 1, -1)),
            slots=self.under(Rules.CLAIMS, (*[1] * 9, 2, 2, 3)),
            spend=self.under(Rules.RATES, _SPENDS),
            timeout=self.under(Rules.TIMEOUTS, (None, None, None, None, 1, 2)),
            attempts=attempts,
            backoff=self.pick((0, 1, 2)) if attempts > 1 else 0,
            fan_out=self.under(Rules.FAN_OUT, _FAN_OUTS) if deps else None,
            items=self.under(Rules.FAN_OUT, (0, 1, 2, 2, 2, 3, 3, None)),
            max_wait=self.under(Rules.SHEDDING, (*[None] * 6, 1, 2)),
            when=self.under(Rules.BRANCHES, (*[None] * 14, True, True, False, False, _RAISES)),
            undo=self.under(Rules.UNDO, (False, True)),
            swallows=self.under(Rules.UNDO, SOMETIMES),
            computes_slots=self.under(Rules.COMPUTED_CLAIMS, (*[False] * 14, *[True] * 5, _RAISES)),
        )
        others = [port for port in ports if port not in (op.port, OPEN)]
        further_ports = [(), *permutations(others, 1), *permutations(others, 2)]
        several = op.port != OPEN and self.under(Rules.SEVERAL_PORTS, (False, False, True))
        ordered = bool(earlier) and self.under(Rules.BRANCHES, SOMETIMES)
        return replace(
            op,
            other_ports=self.pick(further_ports) if several else (),
            after=(self.pick(earlier),) if ordered else (),
            always=not op.fan_out and self.under(Rules.BRANCHES, (*[False] * 5, True)),
        )

    def batched(self, op: OpPlan, batch: BatchPlan, port: str) -> OpPlan:
        """B4, B5: one dep, one slot of one port, and no effects."""
        timeout = op.timeout if self.pick(SOMETIMES) else None
        attempts = self.under(Rules.RETRIES, (op.attempts, 4))  # B8 begins with the third.
        op = replace(op, batch=batch, timeout=timeout, attempts=attempts, deps=op.deps[:1])
        op = replace(op, port=port, other_ports=(), slots=1, computes_slots=False)
        return replace(op, items=0, undo=False, swallows=False)

    def fallbacks(self, op: OpPlan, earlier: Sequence[str], ports: Sequence[str]) -> list[OpPlan]:
        """The op's fallback, that one's, and so on."""
        chain: list[OpPlan] = []
        for depth in range(0 if op.fan_out else self.under(Rules.FALLBACKS, (*[0] * 7, 1, 1, 2))):
            fallback = self.op(f"{op.label}{depth + 2}", earlier, ports)
            if chain:
                chain[-1] = replace(chain[-1], fallback=fallback.label)
            chain.append(replace(fallback, fan_out=None, always=False))
        return chain


Keys = dict[str, Any]

_SECONDS = {"dist": "empirical", "samples": [0, 0, 1, 1, 2, 3]}
_FEW = {"dist": "uniform", "min": 0, "max": 3}
_ONE_OR_TWO = {"dist": "uniform", "min": 1, "max": 2}
_UNEVEN = (
    {"dist": "lognormal", "p50": 1, "p95": 3},
    {"dist": "exponential", "mean": 1},
    {"dist": "triangular", "min": 0, "mode": 1, "max": 3},
)
_ARRIVALS: tuple[Keys, ...] = (
    {"every": _SECONDS},
    {"every": 1, "together": 2, "first": 1},
    {"concurrent": 2},
    {"concurrent": 2, "think": _SECONDS},
    {"at": [0, 0, 1, 3], "warmup": 1},
    {"rate": 0.5},
    {"rate": [1, 0.2], "period": 4},
    {"samples": [[0, 1], [1, 1]], "period": 3},
)
_MODEL_RATES = (
    [{"limit": 2, "per": 2, "reserve": 0.5}],
    [{"limit": 5, "per": 3, "unit": "tokens"}],
    [{"limit": 2, "per": 3, "burst": 2}],
    [{"limit": 3, "per": 2, "unit": "tokens", "burst": 4, "reserve": 0.25}],
)


def model_keys(seed: int) -> Keys:
    """What `from_dict` makes a random model of, with no need of Hypothesis."""
    return ModelChooser(Random(seed)).model()


class ModelChooser:
    """Each model has its own odds of using an option, so some are plain and some use nearly all."""

    def __init__(self, random: Random) -> None:
        self.pick = random.choice
        self.odds = self.pick((0, 1, 2, 2, 4, 4, 7, 7))  # in twenty

    def sometimes(self, times: int = 1) -> bool:
        return self.odds > 0 and self.pick(range(20)) >= 20 - self.odds * times

    def some(self, **options: Sequence[Any]) -> Keys:
        """Some of the keys, each with one of its values."""
        return {key: self.pick(values) for key, values in options.items() if self.sometimes()}

    def model(self) -> Keys:
        ports = {name: self.port() for name in "pqrs"}
        scheduled = [port for port in ports.values() if "period" in port]
        for port in scheduled[1:]:
            port["slots"] = scheduled[0]["slots"]
        workloads = {"x": self.workload("pq", {"inner": "rs", "leaf": "s"})}
        if self.pick((False, True, True)):
            workloads["y"] = self.workload("pqs", {"other": "p"})
        # Inner runs take their ports in either order, and so can deadlock.
        inner = {"inner": ("r", {"leaf": "s"}), "leaf": ("s", {}), "other": ("p", {})}
        for name, (own, further) in inner.items():
            if any(op.get("run") == name for w in workloads.values() for op in w["ops"].values()):
                workloads[name] = self.workload(own, further, arrives=False)
        return {"ports": ports, "workloads": workloads, "staging_per_gb": 1}

    def port(self) -> Keys:
        port = {"slots": self.pick((1, 2, 2, 3))} | self.some(
            per_key=[1, 2],
            max_pending=[0, 1, 2],
            overhead=[1],
            price=[2],
            slowdown=[{"1": 1, "2": 2}],
            cores=[1, 2],
            rates=_MODEL_RATES,
        )
        if self.sometimes():
            scaling = self.some(startup=[1, 2], idle=[1, 3], spare=[1], single_use=[True])
            return port | {"autoscale": {"min": self.pick((0, 1)), "max": 3} | scaling}
        if self.sometimes():
            return port | {"slots": self.pick(([2, 0, 1], [0, 3, 3])), "period": 6}
        return port

    def retry(self) -> Keys:
        retry = {"attempts": self.pick((2, 3, 4)), "backoff": self.pick((0, 1, 2)), "jitter": 0.5}
        return retry | self.some(factor=[1], max_backoff=[2])

    def workload(self, ports: str, inner: dict[str, str], arrives: bool = True) -> Keys:
        ops: dict[str, Keys] = {}
        for label in "abcde"[: self.pick(range(1, 6 if arrives else 3))]:
            earlier = [name for name in ops if len(name) == 1]
            op = ops[label] = self.op(ports, earlier, inner, arrives)
            if "count" not in op and self.sometimes():
                op["fallback"] = f"{label}2"
                ops[f"{label}2"] = self.op(ports, earlier, inner, arrives) | {"always": False}
        if self.sometimes():
            ops["split"] = {"port": ports[0], "duration": _SECONDS, "copies": 4}
            ops["merge"] = {"port": "open", "duration": 1, "copies": 2, "paired_deps": ["split"]}
        undo = {"parallel": self.pick((False, True))} | self.some(timeout=[1, 2])
        keys = {"ops": ops} | self.some(
            window=[1, 2],
            deadline=[0, 2, 3, 5],
            abort_at=[_SECONDS, 4],
            tenants=[{"t": 1, "u": {"share": 1, "keys": 2}}],
            undo=[undo, undo | {"retry": self.retry()}],
            scale=[2],
        )
        keys["on_fault"] = self.pick(("squash", "halt", "cancel", "suspend")[: 3 + arrives])
        if not arrives:
            return keys
        keys |= self.some(pause_for=[1, 2], on_pause=["abandon"], max_resumes=[0, 1])
        return keys | {"arrivals": self.pick(_ARRIVALS) | {"runs": self.pick((2, 3, 4))}}

    def op(self, ports: str, earlier: list[str], inner: dict[str, str], may_pause: bool) -> Keys:
        own = [self.pick([*ports, "open"])]
        if self.sometimes():
            own.append(self.pick([port for port in [*ports, "open"] if port not in own]))
        op: Keys = {"port": own, "duration": self.pick((1, _SECONDS, _SECONDS, _SECONDS))}
        op |= self.some(
            fails=[0.3, 0.6],
            not_retried=[0.3],
            timeout=[1, 2, 4],
            max_wait=[0, 1, 2],
            priority=[-1, 1],
            spend=[{"tokens": 2}, {"tokens": _FEW}],
            when=[0.5],
            fails_after=[1],
        )
        if self.sometimes() and self.sometimes():  # These seldom tie with anything.
            op |= {"duration": self.pick(_UNEVEN)} | self.some(input_bytes=[10**9])
        if "timeout" in op:
            op |= self.some(times_out=[0.3])
        if self.sometimes(2 if "fails" in op else 1):
            op["retry"] = self.retry()
        for key in ("deps", "deps", "after") if earlier else ():
            if self.pick((False, True)):
                op.setdefault(key, []).append(self.pick(earlier))
        if self.pick((False, False, False, True)):
            op |= {"count": self.pick((2, _FEW))} | self.some(tolerant=[True], weights=[[1, 2]])
        else:
            op |= self.some(always=[True])
        if self.sometimes():
            batch = {"size": self.pick((2, 3)), "max_wait": self.pick((0, 1)), "name": "all"}
            batch |= self.some(per_item=[1], max_spend=[{"tokens": 3}])
            return op | {"port": ports[0], "batch": batch}
        op |= (
            self.some(slots=[2, _ONE_OR_TWO], spent=[{"tokens": _FEW}], pauses=[may_pause])
            | self.effects()
        )
        runs = [name for name, needs in inner.items() if not set(needs) & set(own)]
        if runs and self.sometimes(2):
            op |= {"run": self.pick(runs), "turns": _FEW}
            op |= self.some(window=[2], ordered=[True], tolerant=[True])
        return op

    def effects(self) -> Keys:
        effect = {"prepare": _SECONDS, "commit": _SECONDS, "compensate": _SECONDS}
        failing = [effect | {"fails": stage, "chance": 0.5} for stage in ("commit", "compensate")]
        unprepared = [effect, effect | {"fails": "prepare"}]
        keys = self.some(effects=[[effect], [effect, effect], failing, unprepared])
        if self.sometimes(2):
            keys |= {"undo": _SECONDS} | self.some(undo_fails=[0.5])
        return keys
