"""Results as a page to read, and traces as a file for Perfetto."""

from issue_sim.reporting.page import write_page
from issue_sim.reporting.perfetto import write_perfetto
