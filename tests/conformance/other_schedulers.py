"""Schedulers that are not ours, behind `AsyncBackend`, and bugs planted in one of them.

python -m tests.conformance.other_schedulers   # 1,000 cases for each sound one
"""

import asyncio
from collections import Counter
from graphlib import TopologicalSorter

from issue_sim.conformance import AsyncBackend, Lockstep, Rules, play_case


class Graphlib(AsyncBackend):
    """`graphlib` and a `TaskGroup`, which cancels the rest at the first fault."""

    async def run(self, ops, work):
        sorter = TopologicalSorter({op.label: op.deps for op in ops})
        sorter.prepare()
        ports = {op.label: self.ports[op.port] for op in ops}

        async def perform(label):
            async with ports[label]:
                await work(label)
            sorter.done(label)
            start_ready()

        def start_ready():
            for label in sorter.get_ready():
                group.create_task(perform(label))

        async with asyncio.TaskGroup() as group:
            start_ready()


class GraphlibThatGoesOn(Graphlib):
    """The same, but a fault stops only its dependents."""

    async def run(self, ops, work):
        sorter = TopologicalSorter({op.label: op.deps for op in ops})
        sorter.prepare()
        ports = {op.label: self.ports[op.port] for op in ops}
        running, errors = {}, []

        async def perform(label):
            async with ports[label]:
                await work(label)

        async def outcome(label):
            try:
                await perform(label)
            except Exception as error:
                errors.append(error)
            else:
                sorter.done(label)

        while running := [
            *[task for task in running if not task.done()],
            *[asyncio.create_task(outcome(label)) for label in reversed(sorter.get_ready())],
        ]:
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        if errors:
            raise errors[0]


class Gather(AsyncBackend):
    """A task for each op awaits its deps. A fault is reported at once, and the rest go on."""

    async def run(self, ops, work):
        async def perform(op):
            for dep in op.deps:
                await tasks[dep]
            async with self.ports[op.port]:
                await work(op.label)

        tasks = {op.label: asyncio.create_task(perform(op)) for op in ops}
        await asyncio.gather(*tasks.values())


class AsyncDag(AsyncBackend):
    """async-dag has no bound of its own, so semaphores supply the ports."""

    def deps_of(self, op):
        return op.deps

    async def run(self, ops, work):
        from async_dag import build_dag

        def task(op):
            async def perform(*values):
                async with self.ports[op.port]:
                    await work(op.label)

            return perform

        by_label, nodes = {op.label: op for op in ops}, {}
        with build_dag() as manager:
            for label in TopologicalSorter({op.label: op.deps for op in ops}).static_order():
                op = by_label[label]
                nodes[label] = manager.add_node(task(op), *[nodes[dep] for dep in self.deps_of(op)])
        await manager.invoke(None)


class AsyncDagWithDistinctDeps(AsyncDag):
    def deps_of(self, op):
        return dict.fromkeys(op.deps)


class Countdown(AsyncBackend):
    """A scheduler that counts missing deps and free slots. It is sound unless `bug` names one."""

    bug = None

    def make_port(self, slots):
        return {"free": slots or 100, "size": slots or 100}

    async def run(self, ops, work):
        bug, errors, running = self.bug, [], {}
        ports = {name: dict(port) for name, port in self.ports.items()}
        ports = ports if bug == "each run has its own bound" else self.ports
        missing = {op.label: len(set(op.deps)) for op in ops}
        if bug == "a repeated dep is awaited twice":
            missing = {op.label: len(op.deps) for op in ops}
        ready = [op for op in ops if not op.deps]

        def release_dependents(label):
            for op in ops:
                if label in op.deps:
                    repeats = bug == "a repeated dep is counted off twice"
                    missing[op.label] -= op.deps.count(label) if repeats else 1
                    if missing[op.label] <= 0 and missing[op.label] > -9:
                        ready.append(op)
                        missing[op.label] = -9

        def settle(task):
            op = running.pop(task)
            if not (task.exception() and bug == "a fault leaks its slot"):
                ports[op.port]["free"] += 1
            if task.exception():
                errors.append(task.exception())
            if not task.exception() or bug == "a fault counts as done":
                release_dependents(op.label)

        while running or (ready and not (errors and bug == "it stops at the first fault")):
            for op in list(ready):
                if ports[op.port]["free"] > (-1 if bug == "the bound is off by one" else 0):
                    ports[op.port]["free"] -= 1
                    ready.remove(op)
                    running[asyncio.create_task(work(op.label))] = op
            await asyncio.sleep(0.2)
            done = [task for task in running if task.done()]
            if bug == "only one end is seen in a tick":
                for task in done[1:]:
                    task.exception()
                    ports[running.pop(task).port]["free"] += 1
                done = done[:1]
            for task in done:
                settle(task)
            if bug == "a join is started by each dep that ends in a tick" and len(done) > 1:
                ready += [op for op in ready if len(set(op.deps)) > 1]
            if bug == "the last op to end decides the status" and done and not done[-1].exception():
                errors.clear()
            if bug == "it returns once the last op has started" and max(missing.values()) <= 0:
                break
        if bug == "a skipped op is the only sign of failure" and max(missing.values()) <= 0:
            return
        if errors:
            raise errors[0]


def campaign(backend, rules, count):
    reached = Counter()
    for seed in range(count):
        with Lockstep(backend, rules=rules) as lockstep:
            play_case(lockstep, seed)
        reached += lockstep.reached
    return reached


SOUND = {
    Graphlib: Rules.SAFETY | Rules.FAIL_FAST,
    GraphlibThatGoesOn: Rules.SAFETY,
    Gather: Rules.FAIL_FAST,
    Countdown: Rules.SAFETY,
    AsyncDagWithDistinctDeps: Rules.SAFETY | Rules.FAIL_FAST,
}

if __name__ == "__main__":
    for sound, its_rules in SOUND.items():
        print(f"{sound.__name__} passed 1,000 cases: {dict(campaign(sound, its_rules, 1000))}")
