"""Simulated mixtures with known labels."""

import numpy as np


def simulate_gaussian_clusters(
    row_count: int, column_count: int, cluster_count: int, seed: int, imbalance: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate a Gaussian mixture with means from N(0, 9 I) and random covariances.

    The eigenvalues of each covariance are uniform from 0.3 to 1.5.

    Parameters
    ----------
    row_count, column_count, cluster_count : int
        The size of the mixture and of the sample.
    seed : int
        The seed of NumPy's generator.
    imbalance : float, default 1
        The ratio of the largest weight to the smallest. The weights decrease geometrically.

    Returns
    -------
    x : numpy.ndarray of shape (row_count, column_count)
        The rows.
    labels : numpy.ndarray of shape (row_count,)
        The cluster of each row.
    """
    rng = np.random.default_rng(seed)
    weights = np.geomspace(imbalance, 1, cluster_count)
    labels = rng.choice(cluster_count, row_count, p=weights / weights.sum()).astype(np.int16)
    x = rng.standard_normal((row_count, column_count))
    for cluster in range(cluster_count):
        axes = np.linalg.qr(rng.standard_normal((column_count, column_count)))[0]
        factor = axes * np.sqrt(rng.uniform(0.3, 1.5, column_count))
        is_member = labels == cluster
        x[is_member] = rng.normal(0, 3, column_count) + x[is_member] @ factor.T
    return x, labels
