import ast
from pathlib import Path

import numpy as np

import dpjax


def test_device_code_has_no_constant_outside_the_float32_range():
    """A TPU emulates float64 with the exponent range of float32."""
    limits = np.finfo(np.float32)
    sources = {path: path.read_text("utf-8") for path in Path(dpjax.__file__).parent.rglob("*.py")}
    out_of_range = [
        (path.name, node.lineno, node.value)
        for path, source in sources.items()
        # The constants in `posterior` are used by NumPy on the host.
        if ("jnp." in source or "xp." in source) and path.parent.name != "posterior"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and isinstance(node.value, float) and node.value
        if not float(limits.tiny) <= node.value <= float(limits.max)
    ]
    assert not out_of_range
