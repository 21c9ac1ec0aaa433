"""The fallback from float32 to float64 rows."""

import numpy as np
import pytest

import dpjax
from dpjax.numerics.precision import PrecisionLostError
from dpjax.runtime.precision import run_with_precision_fallback


def test_an_invalid_operation_in_float32_is_retried_in_float64():
    def compute_root(dtype):
        # The argument is negative after rounding to float32, and positive in float64.
        return np.sqrt(dtype.type(1 + 2e-9) - dtype.type(1) - dtype.type(1e-9))

    assert run_with_precision_fallback(compute_root, np.float32) == pytest.approx(1e-9**0.5)


@pytest.mark.parametrize(
    ("initial_dtype", "expected"), [("float32", ["float32", "float64"]), ("float64", ["float64"])]
)
def test_a_loss_of_precision_in_float64_is_an_input_error(initial_dtype, expected):
    dtype_names = []

    def lose_precision(dtype):
        dtype_names.append(dtype.name)
        raise PrecisionLostError

    with pytest.raises(dpjax.InputError, match="float64 cannot resolve"):
        run_with_precision_fallback(lose_precision, initial_dtype)
    assert dtype_names == expected
