import pytest


@pytest.fixture
def model(tmp_path):
    """Four seconds of work in pieces of one, then a last second."""
    path = tmp_path / "model.toml"
    path.write_text(
        """
        ports.p.slots = 2
        ops.split = { port = "p", count = 4, duration = 1 }
        ops.join = { port = "open", deps = ["split"], duration = 1 }
        """
    )
    return path
