"""The rules as a state machine: inputs and integer time in, actions out.

This is the face that the two back ends use. It is not public. Start reading at `scheduler`.
"""

from issue_spec.limits import Autoscale
from issue_spec.machine.graph import Graph, Labeller, canonical_order
from issue_spec.machine.readings import (
    Labels,
    Wait,
    holders_of,
    oldest_wait,
    only_visit,
    snapshot,
    timing_of,
    trace_of,
    visits_of,
    waiting_for,
    waits_of,
)
from issue_spec.machine.records import (
    Entry,
    Failure,
    Group,
    Lease,
    Obstacle,
    Port,
    Reason,
    Refusal,
    Run,
    Timer,
)
from issue_spec.machine.rules.admitting import StreamWindow
from issue_spec.machine.rules.capacity import shift
from issue_spec.machine.rules.nesting import inherit
from issue_spec.machine.scheduler import Owner, Refused, Scheduler
from issue_spec.machine.states import (
    ADMITTED,
    IN_SLOT,
    SETTLED,
    UNDER_WAY,
    Act,
    EntryState,
    Phase,
    State,
    TimerKind,
)
