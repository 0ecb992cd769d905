import pytest

from neuraltypes.graph.flow import following


@pytest.fixture
def strictly(monkeypatch):
    """Let an error in a built-in rule through, where the engine would carry on without the rule."""
    monkeypatch.setattr(following, "UNUSUAL_CALL", ())
