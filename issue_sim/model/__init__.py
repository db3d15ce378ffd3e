"""Models: read from a file or made from recorded runs, and drawn into scripts."""

from issue_sim.model.arrivals import Arrivals
from issue_sim.model.building import from_dict
from issue_sim.model.distributions import mean
from issue_sim.model.draws import draw, port_scripts
from issue_sim.model.durations import parse_duration
from issue_sim.model.files import ReadOptions
from issue_sim.model.overrides import parse_settings, with_keys
from issue_sim.model.parts import Model, OpModel, PortModel, Replay, WorkloadModel
from issue_sim.model.recorded import RecordedRun, Records, Task
from issue_sim.model.replaying import replay
