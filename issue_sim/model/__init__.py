"""Models: read from a file's keys, and drawn into the scripts that the back ends play."""

from issue_sim.model.arrivals import FEWEST_IN_A_STREAM, Arrivals, is_stream
from issue_sim.model.building import BYTES_PER_GB
from issue_sim.model.distributions import Duration, Floats, Ints, RandomStream
from issue_sim.model.files import ReadOptions, parse_duration
from issue_sim.model.model import Model, from_dict
from issue_sim.model.ports import OPEN, STAGING, PortModel, Schedule, Slowdown
from issue_sim.model.script import Effect, RunScript, Script, Try, Work, Workload
from issue_sim.model.traffic import more_arrivals
from issue_sim.model.validation import parse_settings, validate
