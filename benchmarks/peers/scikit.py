"""scikit-learn's variational mixture."""

import warnings
from typing import Any

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture


def fit(x: np.ndarray, components: int, **options: Any) -> BayesianGaussianMixture:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return BayesianGaussianMixture(n_components=components, random_state=0, **options).fit(x)


def run_iterations(x: np.ndarray, components: int, count: int) -> BayesianGaussianMixture:
    return fit(x, components, max_iter=count, tol=0, init_params="random_from_data")


def compute_log_density(fitted: BayesianGaussianMixture, x: np.ndarray) -> np.ndarray:
    """Compute the fitted mixture's log density; ``score_samples`` is not normalized."""
    parts = zip(fitted.means_, fitted.covariances_, strict=True)
    scores = [multivariate_normal.logpdf(x, mean, covariance) for mean, covariance in parts]
    return logsumexp(scores, b=fitted.weights_[:, None], axis=0)
