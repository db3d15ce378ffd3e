import pytest

from issue_sim.backends.rehearsal import rehearse_script
from issue_sim.backends.simulator import play


@pytest.fixture(params=[play, rehearse_script], ids=["simulator", "runtime"])
def player(request):
    """Plays a script on one back end."""
    return request.param
