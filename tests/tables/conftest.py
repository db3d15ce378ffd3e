import pytest

from issue_sim.inputs.loading import read_records
from issue_sim.model import ReadOptions


@pytest.fixture
def save(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "jobs.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.fixture
def read(save):
    return lambda text, **options: read_records(save(text), ReadOptions(**options))
