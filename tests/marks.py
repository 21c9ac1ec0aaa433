import pytest


def long_but(quick, values):
    """Convert ``values`` to pytest parameters, and mark all but the ``quick`` ones as long."""
    return [
        pytest.param(value, marks=[pytest.mark.long] * (value not in quick)) for value in values
    ]
