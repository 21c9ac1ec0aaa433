import jax
import numpy as np
import pytest

from dpjax import InputError, processes

KEY = np.zeros(2, np.uint32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: processes.chinese_restaurant(0, 3, 1.0), "key must be one JAX key"),
        (lambda: processes.stick_breaking(np.stack([KEY, KEY]), 3, 1.0), "key must be one JAX key"),
        (
            lambda: processes.stick_breaking_log_prob(([0.0], 0.0), 1.0),
            "remainder must be 1, not 2",
        ),
        (lambda: processes.stick_breaking(KEY, 0, 1.0), "n must be a whole number"),
        (lambda: processes.stick_breaking(KEY, 3, 0.0), "alpha must be above 0"),
        (lambda: processes.stick_breaking(KEY, 3, np.nan), "alpha must be finite"),
        (lambda: processes.stick_breaking(KEY, 3, "1"), "alpha must contain real numbers"),
        (lambda: processes.stick_breaking(KEY, 3, [1.0, 2.0]), "alpha must be one number.*vmap"),
        (lambda: processes.stick_breaking(KEY, 3, -0.6, 0.5), "alpha must be above -discount"),
        (
            lambda: processes.stick_breaking(KEY, 3, 1.0, 1.0),
            "discount must be at least 0 and below 1",
        ),
        (lambda: jax.jit(processes.stick_breaking)(KEY, 3, 1.0), "n must be a whole number"),
        (
            lambda: jax.jit(lambda: processes.stick_breaking(KEY, 3, -1.0))(),
            "alpha must be above 0",
        ),
        (lambda: processes.stick_breaking_log_prob(np.zeros(2), 1.0), "weights must be a pair"),
        (lambda: processes.truncation_level(1e-9, 1.0, 0.9), "allow a larger"),
        (lambda: jax.jit(processes.truncation_level)(0.1, 1.0), "outside jit"),
        (lambda: processes.alpha_for_num_clusters(10, 10), "mean must be between 1 and n = 10"),
        (lambda: processes.partition_log_prob([0.5, 1.0], 1.0), "labels must contain integers"),
        (lambda: processes.partition_log_prob([0, 2**40], 1.0), "labels must be at most"),
        (lambda: processes.fragment_log_prob([0, 1], [0], 1.0), "coarse must label 2 items"),
        (lambda: processes.polya_urn(KEY, 3, [1, 0]), "balls must be finite and above 0"),
        (lambda: processes.polya_urn(KEY, 3, []), "balls must not be empty"),
        (
            lambda: processes.size_biased_permutation(KEY, [0, np.nan]),
            "log_weights must be logarithms",
        ),
        (lambda: processes.polya_tree_update(np.ones((2, 2)), [0.5]), r"2\*\*depth - 1"),
        (lambda: processes.polya_tree_update(np.ones((3, 2)), [1.5]), "must be from 0 to 1"),
        (lambda: processes.indian_buffet_log_prob([[2]], 1.0), "dishes must be 0 or 1"),
        (
            lambda: processes.gamma_poisson_log_prob([[0.5]], 1.0),
            "counts must be nonnegative integers",
        ),
        (lambda: processes.bernoulli_process(KEY, 2, [0.5]), "at most 0"),
        (
            lambda: processes.exchangeable_graph_log_prob([[0]], [0.5], 0.5),
            "graphon must be a function",
        ),
        (lambda: processes.ChineseRestaurant(3, [1.0, -1.0]), "alpha must be above 0"),
        (lambda: processes.StickBreaking(3, [1.0, 2.0], [0.1, 0.2, 0.3]), "must broadcast"),
    ],
)
def test_error_messages_name_the_invalid_argument(call, message):
    with pytest.raises(InputError, match=message):
        call()
