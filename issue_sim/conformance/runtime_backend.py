"""The runtime under the kit, on its virtual clock and with its public calls."""

import asyncio
from collections.abc import Sequence

import issue_runtime as issue
from issue_runtime.testing.virtual_loop import REST, VirtualLoop
from issue_sim.conformance.choices import OPEN
from issue_sim.conformance.lockstep import Divergence
from issue_sim.conformance.reference import steps
from issue_sim.conformance.reference.plans import RatePlan
from issue_sim.conformance.reference.steps import Event, Step
from issue_sim.conformance.runtime_user import Program, UserRun
from issue_spec.limits import NS_PER_SECOND


def _rates(plans: Sequence[RatePlan]) -> list[issue.Rate]:
    return [issue.Rate(rate.limit, rate.per, rate.unit, rate.reserve) for rate in plans]


def _port(step: steps.AddPort) -> issue.Port:
    if step == steps.AddPort(OPEN, None):
        return issue.OPEN
    return issue.Port(
        step.slots,
        name=step.port,
        rates=_rates(step.rates),
        per_key=step.per_key,
        max_pending=step.max_pending,
    )


class RuntimeBackend:
    """Our asyncio back end. Once every run has ended, no task may be left and no slot held."""

    def __init__(self) -> None:
        self.loop = VirtualLoop()
        self.program = Program()
        self.traces = self.program.traces

    def take(self, step: Step) -> list[Event]:
        program = self.program
        program.observed = []
        self.loop.run_until_complete(self._take(step))
        for task in [task for task in program.tasks if task.done()]:
            program.tasks.remove(task)
            task.result()
        if len(self.traces) == len(program.runs):
            loads = issue.scoreboard(program.ports).values()
            if asyncio.all_tasks(self.loop) or any(load.active or load.pending for load in loads):
                raise Divergence("every run has ended, but a task or a slot is left")
        return program.observed

    def close(self) -> None:
        try:
            if self.program.tasks or len(self.traces) < len(self.program.runs):
                self.loop.run_until_complete(self._cut_short())
        finally:
            self.loop.close()

    async def _take(self, step: Step) -> None:
        program = self.program
        match step:
            case steps.AddPort():
                program.ports[step.port] = _port(step)
            case steps.Resize():
                program.ports[step.port].resize(step.slots)
            case steps.SetRates():
                program.ports[step.port].set_rates(_rates(step.rates))
            case steps.Hold():
                program.ports[step.port].hold(step.seconds)
            case steps.Start(inside=None):
                program.start(step)
            case steps.Start():
                program.gates[step.inside].set_result(step)
            case steps.Finish() | steps.PrepareNow() | steps.Correct():
                program.gates[step.run, step.op].set_result(step)
            case steps.FinishBatch():
                program.batch_gates()[step.nth].set_result(step)
            case steps.Answer():
                program.gates[step.run, step.key].set_result(step)
            case steps.Abort() | steps.Resume() | steps.Abandon():
                self._steer(program.runs[step.run], step)
        await self._rest(step.seconds if isinstance(step, steps.Advance) else 0)

    def _steer(self, run: UserRun, step: Step) -> None:
        match step:
            case steps.Abort():
                run.signal.abort()
            case steps.Resume() if run.suspension is not None:
                if step.new_signal:
                    run.signal = issue.Signal()
                signal = run.signal if step.new_signal else None
                run.follow(issue.resume(run.suspension, signal=signal))
            case steps.Abandon() if run.suspension is not None:
                run.follow(issue.abandon(run.suspension))

    async def _rest(self, seconds: int) -> None:
        """Return after so long, behind every other timer that is due by then."""
        rested = self.loop.create_future()
        self.loop.call_after_ns(seconds * NS_PER_SECOND, REST + 1, rested.set_result, None)
        await rested

    async def _cut_short(self) -> None:
        self.program.fail_all_work()
        for number, run in self.program.runs.items():
            self._steer(run, steps.Abort(number))
            self._steer(run, steps.Abandon(number))
        # `always` ops and compensations may yet have to wait for rates and holds.
        await self._rest(3600)
