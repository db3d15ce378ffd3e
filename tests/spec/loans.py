"""What a back end holds for the machine, by its actions alone. In the end it must be nothing."""

from issue_spec.machine import Act, Phase, TimerKind


class Loans:
    """The timers that are set, and the leases that are asked for or granted."""

    def __init__(self):
        self.timers = {}
        self.asked = {}
        self.granted = {}

    def note(self, actions):
        """Taking back what is not out is a `KeyError`."""
        for act, _, subject in actions:
            if act is Act.SET_TIMER:
                self.timers[subject] = None
            elif act is Act.CLEAR_TIMER:
                del self.timers[subject]
                assert subject.is_set is False
            elif act is Act.ASK:
                self.asked[subject] = None
            elif act is Act.UNASK:
                self.answer(subject, granted=False)
            elif act is Act.RELEASE:
                del self.granted[subject]
            if act in (Act.UNASK, Act.RELEASE):
                assert subject.is_asked is False

    def answer(self, lease, granted):
        del self.asked[lease]
        if granted:
            self.granted[lease] = None

    def check(self, scheduler, runs):
        """An input leaves nothing to the next, and once no run is under way nothing is kept."""
        assert not scheduler.touched and not scheduler.waits
        if scheduler.issuing_deferred:
            return
        assert not scheduler.dirty and not scheduler.joined
        if any(run.phase not in (Phase.ENDED, Phase.SUSPENDED) for run in runs):
            return
        assert all(timer.kind is TimerKind.AUTOSCALE for timer in self.timers)
        assert not self.asked and not self.granted
        assert not scheduler.open_claims and scheduler.may_deadlock is False
        assert not scheduler.nested and not scheduler.waits_for
        for run in runs:
            assert not any(run.claims) or run.phase is Phase.SUSPENDED
            for port in run.used_ports:
                queue = port.queue
                assert not (port.active or port.pending or port.runs or port.timer or port.asked)
                assert not (queue.held_by_key or port.waiting or port.groups)
                assert not (queue.line.waiters or queue.tiers or queue.places or queue.insisting)
                assert not (queue.held or queue.held_plainly or queue.passed_over)
