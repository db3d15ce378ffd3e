"""Writes the traces of a scheduler that may be wrong, from a transcript of what it did.

A transcript first declares its runs, and any options of their ops and ports, by a trace's keys:

    run a@p b@p+q(a) {window: 2}     b is on two ports and needs a
    op a b {priority: 1}
    port p {slots: 2}                a port has one slot by default, and an op with none is on open

Each further line has a time and events, which are the methods of `Log`. An event of a run names one
of its ops, or else concerns the first run. Runs start at 0 unless an event says otherwise.
"""

import re

import yaml

from issue_spec import Trace
from tests.spec.trace_lines import minimal

ORIGIN = 1000  # So that no law can take a run's own time for the shared clock's.


class Recording:
    """One run's line of a trace file, in the making."""

    def __init__(self, stated):
        self.stated = stated
        self.started = self.now = 0
        self.ops, self.effects, self.changes = {}, {}, []
        lists = ("issued", "settled", "prepared", "committed", "compensated", "pauses", "failures")
        self.line = {key: [] for key in lists}

    def trace(self, ports, clock):
        line = {"format": 1, "rules": 2, "clock": clock, **self.line}
        line |= {"started_ns": ORIGIN + self.started, "wall_ns": self.now}
        line["ops"] = {
            label: {"ready_ns": self._ready(label), **op} for label, op in self.ops.items()
        }
        line["effects"] = [self.effects[key] for key in sorted(self.effects, key=self._place)]
        used = [it for op in self.ops.values() for it in (op["port"], *op["other_ports"])]
        line["ports"] = {name: self._as_seen(name, *ports[name]) for name in used}
        line["status"] = self.line.get("status") or self._status()
        line["primary"] = line["failures"][0]["label"] if line["status"] == "failed" else None
        trace = Trace.from_dict(line | self.stated)
        return minimal(trace) if self.stated.get("only_required_keys") else trace

    def _place(self, key):
        label, request = key.split("#")
        return list(self.ops).index(label), int(request)

    def _ready(self, label):
        """When it had all that it waits for."""
        op = self.ops[label]
        deps = [self.ops[dep] for dep in op["deps"]]
        times = [dep["settled_ns"] if op.get("always") or self._gave(dep) else None for dep in deps]
        served = [it for it in self.ops.values() if it.get("fallback") == op.get("parent", label)]
        times += [it.get("fell_back_ns") for it in served]
        return None if None in times else max(times, default=0)

    def _gave(self, op):
        is_tolerated = self.ops.get(op.get("parent"), {}).get("fan_out") == "tolerant"
        return op["status"] == "retired" or (op["status"] == "faulted" and is_tolerated)

    def _as_seen(self, name, port, changes):
        port = {**port, "changes": [], "revision": 0}
        size = port["slots"]
        for at, change in changes:
            size = change.get("slots", size)
            if at < self.started:
                port |= {"slots": size, "rates": change.get("rates", port.get("rates", []))}
                port["revision"] += "rates" in change
            elif at <= self.started + self.now:
                own = {"at_ns": at - self.started, "slots": size, **change}
                if "held_until" in change:
                    own["held_until_ns"] = change["held_until"] - self.started
                port["changes"].append(own)
        return port

    def _status(self):
        if self.line["failures"]:
            return "failed"
        if "aborted_ns" in self.line:
            return "aborted"
        is_paused = self.line["pauses"] and "ended_ns" not in self.line["pauses"][-1]
        return "suspended" if is_paused else "succeeded"


class Log:
    """An event is called for each name after it. `a#0` is an entry, or its undo at a port."""

    def __init__(self, transcript):
        self.runs, self.ports, self.groups = [], {"open": ({"slots": None}, [])}, 0
        for text in transcript.strip().splitlines():
            time, events = re.fullmatch(r" *(\d*)(.*)", text.partition("|")[0]).groups()
            self.time = int(time or 0)
            for event in filter(str.strip, events.split(";")):
                verb, names, keys = re.fullmatch(r" *(\w+)([^{]*)(.*)", event).groups()
                for name in [names] if verb == "run" else names.split() or [None]:
                    self._turn_to(name)
                    getattr(self, verb)(name, **yaml.safe_load(keys) or {})

    def traces(self, clock="virtual"):
        return [run.trace(self.ports, clock) for run in self.runs]

    def _turn_to(self, name):
        label = name and re.split("[#+]", name)[0]
        runs = [run for run in self.runs if not name or label in run.ops]
        if runs:
            self.own, self.line, self.its = runs[0], runs[0].line, runs[0].ops.get(label)
            self.now = self.own.now = self.time - self.own.started

    # Declarations

    def run(self, ops, **stated):
        self.runs.append(run := Recording(stated))
        for label, ports, deps in re.findall(r"([\w\[\]]+)(?:@([\w+]+))?(?:\((.*?)\))?", ops):
            port, *others = (ports or "open").split("+")
            op = {"status": "pending", "port": port, "other_ports": others, "deps": deps.split()}
            run.ops[label] = op | {"issued_ns": None, "settled_ns": None, "attempts": []}
            if child := re.fullmatch(r"(\w+)\[(\d+)\]", label):
                run.ops[label] |= {"parent": child[1], "index": int(child[2])}
            for name in (port, *others):
                self.ports.setdefault(name, ({"slots": 1}, []))

    def op(self, _, **keys):
        self.its |= keys

    def port(self, name, **keys):
        self.ports[name][0].update(keys)

    # Runs and ports

    def start(self, _):
        self.own.started, self.own.now = self.time, 0

    def end(self, _):
        """Otherwise a run ends with its last event."""

    def abort(self, _):
        self.line["aborted_ns"] = self.now

    def expire(self, _):
        self.line |= {"aborted_ns": self.now, "expired": True}

    def cancel(self, _):
        self.line["cancelled_ns"] = self.now

    def drain(self, _):
        self.line["pauses"].append({"began_ns": self.now})

    def suspend(self, _):
        if not self.line["pauses"] or "ended_ns" in self.line["pauses"][-1]:
            self.drain(_)
        self.line["pauses"][-1]["suspended_ns"] = self.now

    def resume(self, _):
        self.line["pauses"][-1]["ended_ns"] = self.now

    def abandon(self, _):
        self.resume(_)
        self.line["status"] = "abandoned"

    def blame(self, label, kind="op"):
        """Failures are ranked as they are listed."""
        self.line["failures"].append({"kind": kind, "label": label})

    def change(self, port, **keys):
        self.ports[port][1].append((self.time, keys))

    # Attempts

    def _attempts(self, name):
        if "#" in name:
            return self.own.effects[name].setdefault("undo_attempts", [])
        return self.its["attempts"]

    def ready(self, _):
        self.its["ready_ns"] = self.now

    def queue(self, name):
        self._attempts(name).append({"queued_ns": self.now, "issued_ns": None})

    def issue(self, name, group=None):
        if "+" in name:
            return self._issue_group(name.split("+"), group or {})
        attempts = self._attempts(name)
        if not attempts or "ending" in attempts[-1]:
            self.queue(name)
        attempts[-1] |= {"issued_ns": self.now, "group": group}
        if "#" not in name and self.its["issued_ns"] is None:
            self.its["issued_ns"] = self.now
            self.line["issued"].append(name)
        return None

    def _issue_group(self, labels, stated):
        """The first leads, and `?` is an op of a run that is missing."""
        self.groups += 1
        for label in labels:
            if label != "?":
                self._turn_to(label)
                group = {"number": self.groups, "size": len(labels), "leads": label == labels[0]}
                self.issue(label, group | stated)

    def leave(self, name, ending="withdrawn", retry_at=None):
        due = retry_at and retry_at - self.own.started
        self._attempts(name)[-1] |= {
            "ended_ns": self.now,
            "ending": ending,
            "backoff_until_ns": due,
        }

    def crash(self, name, retry_at=None):
        self.leave(name, "failed", retry_at)

    def correct(self, name, **spend):
        corrections = self._attempts(name)[-1].setdefault("corrections", [])
        corrections.append({"at_ns": self.now, "spend": spend})

    # Settlements

    def retire(self, label, status="retired"):
        if self.its["attempts"] and "ending" not in self.its["attempts"][-1]:
            self.leave(label)
        self.its |= {"status": status, "settled_ns": self.now}
        self.line["settled"].append(label)

    def fault(self, label):
        self.retire(label, "faulted")

    def finish(self, label):
        self.leave(label, "returned")
        self.retire(label)

    def fail(self, label):
        self.crash(label)
        self.fault(label)
        self.blame(label)

    def pause(self, label):
        self.finish(label)
        self.its["pauses"] = True

    def squash(self, label, by=None, cause="upstream"):
        self.retire(label, "squashed")
        self.its["cause"] = cause and {"kind": cause, "label": by}

    def skip(self, label):
        self.retire(label)
        self.its["skipped"] = True

    def refuse(self, label, why=None):
        self.fault(label)
        self.blame(label)
        self.its |= {"refused": True, "refusal": why}

    def stall(self, _):
        self.its.setdefault("stalled_ns", []).append(self.now)

    def fall_back(self, _):
        self.its["fell_back_ns"] = self.now

    # The journal

    def _call(self, key, stage, listed_under, until=None, ok=True, **keys):
        began, self.own.now = self.now, self.now if until is None else until - self.own.started
        self.own.effects[key] |= {stage: {"began_ns": began, "ended_ns": self.own.now, "ok": ok}}
        self.own.effects[key] |= keys
        if ok or stage == "commit":
            self.line[listed_under].append(key)

    def prepare(self, key, **keys):
        label, request = key.split("#")
        attempt = sum(it["issued_ns"] is not None for it in self.its["attempts"]) or 1
        self.own.effects[key] = {"op": label, "request": int(request), "attempt": attempt}
        self._call(key, "prepare", "prepared", **keys)

    def commit(self, key, **keys):
        self._call(key, "commit", "committed", **keys)

    def compensate(self, key, **keys):
        self._call(key, "compensate", "compensated", **keys)
