"""``DPMixture``, a scikit-learn estimator that wraps ``dpjax.fit``."""

import warnings
from itertools import compress
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_triangular
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from dpjax import families
from dpjax.data.column_types import check_column_types
from dpjax.data.frames import convert_to_pandas
from dpjax.data.table import TableData, get_column_names, is_frame, is_sparse, load_data
from dpjax.data.weights import convert_weights
from dpjax.errors import InputError
from dpjax.fitting.incremental import IncrementalFit
from dpjax.fitting.methods import should_merge_by_default
from dpjax.fitting.single import fit
from dpjax.fitting.weighting import resolve_deduplicate
from dpjax.kernels.vi.cavi import VI
from dpjax.kernels.vi.svi import SVI
from dpjax.partitions.distances import select_evenly_spaced
from dpjax.posterior.levels import resolve_level
from dpjax.posterior.result import Posterior
from dpjax.priors.dirichlet import DirichletProcess

FAMILIES = {"full": families.Gaussian, "diag": families.DiagonalGaussian}
GAUSSIAN_FAMILIES = (*FAMILIES.values(), families.GaussianLocation)
GAUSSIAN_ATTRIBUTES = ("means_", "covariances_", "precisions_", "precisions_cholesky_")
# The residual variance of an excluded column, as a fraction of its variance (1 if it is constant).
RIDGE_FRACTION = 1e-6
MAX_REGRESSION_ROWS = 4096


def _is_variational(mixture: "DPMixture") -> bool:
    if not isinstance(mixture.method, VI | SVI) and mixture.method not in ("vi", "svi"):
        raise AttributeError(f"partial_fit needs method='vi' or 'svi', not {mixture.method!r}.")
    return True


class DPMixture(DensityMixin, BaseEstimator):
    """A Dirichlet process mixture, with the methods of ``BayesianGaussianMixture``.

    The number of clusters is inferred, so there is no ``n_components``. Values may be NaN, a
    DataFrame may have categorical columns, and with ``family=Multinomial()`` X may be sparse.

    Parameters
    ----------
    method : str or method options, default "vi"
        ``"vi"``, ``"svi"``, or an exact sampler such as ``"slice"``; see ``dpjax.fit``.
    covariance_type : {"full", "diag"}, default "full"
        The form of each cluster's covariance matrix.
    weight_concentration_prior : float or dpjax.Gamma, optional
        The concentration α, or its prior.
    prior : prior, optional
        Any prior of ``dpjax.fit``, instead of ``weight_concentration_prior``.
    family : family, optional
        Any family of ``dpjax.fit``, instead of ``covariance_type``.
    deduplicate : bool, optional
        As in ``dpjax.fit``. The default is True unless ``family`` is given.
    column_types : mapping, "auto" or "real", optional
        As in ``dpjax.fit``. By default, the types are detected unless ``family`` is given.
    merge : bool, optional
        Whether a cluster may consist of several components, as in ``dpjax.fit``. The default is
        True unless ``family`` is given. The Gaussian attributes are then those of whole clusters.
    cluster_count : int, optional
        The number of clusters into which the components are merged.
    n_init : int, default 4
        The number of VI restarts or MCMC chains.
    warmup, draws, max_sweeps : int, optional
        As in ``dpjax.fit``.
    device : str, optional
        As in ``dpjax.fit``.
    random_state : int or numpy.random.RandomState, optional
        An integer is the ``seed`` of ``dpjax.fit``.
    verbose : int, default 0
        Whether to show progress.

    Attributes
    ----------
    posterior_ : dpjax.Posterior
        The full result.
    n_components_ : int
        The number of clusters.
    labels_ : numpy.ndarray of shape (row_count,)
        The cluster of each row in the most recent data.
    weights_ : numpy.ndarray of shape (n_components_,)
        The posterior mean weights, normalized to sum to 1.
    means_, covariances_ : numpy.ndarray
        Posterior means in the data's units, with the shapes of scikit-learn. They exist only if
        one Gaussian family models all columns.
    precisions_, precisions_cholesky_ : numpy.ndarray
        The inverses of ``covariances_``, and their Cholesky factors.
    converged_ : bool
        Whether the convergence diagnostics passed.
    n_iter_ : int
        The number of VI iterations, or of sweeps per chain.
    lower_bound_ : float or None
        For VI, the final ELBO.
    lower_bounds_ : numpy.ndarray or None
        For VI, the ELBO of each iteration.

    Examples
    --------
    >>> import dpjax
    >>> table = dpjax.read_file(dpjax.datasets.path("faithful"))
    >>> mixture = dpjax.DPMixture(random_state=0).fit(table)
    >>> mixture.predict(table).shape
    (272,)
    """

    def __init__(
        self,
        *,
        method: Any = "vi",
        covariance_type: str = "full",
        weight_concentration_prior: Any = None,
        prior: Any = None,
        family: Any = None,
        deduplicate: bool | None = None,
        column_types: Any = None,
        merge: bool | None = None,
        cluster_count: int | None = None,
        n_init: int = 4,
        warmup: int | None = None,
        draws: int | None = None,
        max_sweeps: int | None = None,
        device: str | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
    ) -> None:
        self.method = method
        self.covariance_type = covariance_type
        self.weight_concentration_prior = weight_concentration_prior
        self.prior = prior
        self.family = family
        self.deduplicate = deduplicate
        self.column_types = column_types
        self.merge = merge
        self.cluster_count = cluster_count
        self.n_init = n_init
        self.warmup = warmup
        self.draws = draws
        self.max_sweeps = max_sweeps
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = isinstance(self.family, families.Multinomial)
        return tags

    def fit(
        self,
        X: TableData,
        y: object = None,
        sample_weight: ArrayLike | None = None,
        known_labels: ArrayLike | None = None,
    ) -> Self:
        """Fit the mixture, replacing any earlier fit.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (row_count, column_count)
            The rows. NaN is a missing value.
        y : object
            Ignored.
        sample_weight : array-like of shape (row_count,), optional
            Non-negative row weights, as in ``dpjax.fit``.
        known_labels : array-like of shape (row_count,), optional
            The class of some rows, and a missing value or -1 for the others, as in ``dpjax.fit``.

        Returns
        -------
        DPMixture
            This estimator.

        Raises
        ------
        InputError
            If the data or the parameters are invalid.
        """
        options, X = self._build_fit_options(), convert_to_pandas(X)
        if self.family is None and is_frame(X):
            from pandas.api.types import is_numeric_dtype

            is_numeric = [is_numeric_dtype(dtype) for dtype in X.infer_objects().dtypes]
            if not all(is_numeric):
                numeric_names = tuple(compress(get_column_names(X), is_numeric))
                options["family"] = families.Columns({numeric_names: options["family"]})
        self._is_gaussian = isinstance(options["family"], GAUSSIAN_FAMILIES)
        data = X = self._validate_input(X, reset=True, ensure_min_samples=2)
        if hasattr(self, "feature_names_in_") and not is_frame(X):
            import pandas as pd

            data = pd.DataFrame(X, columns=self.feature_names_in_, copy=False)
        post = fit(data, sample_weight=sample_weight, known_labels=known_labels, **options)
        self._incremental_fit: IncrementalFit | None = None
        if self._is_gaussian:
            self._regress_excluded_columns(X, post._representation.data.scaling.column_indices)
        return self._set_fitted_attributes(post, post.labels)

    @available_if(_is_variational)
    def partial_fit(
        self, X: TableData, y: object = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add a batch of rows to the fit, in bounded memory. It may add clusters.

        The first batch is fitted as by ``fit``, and fixes the columns, their categories, and the
        default prior's center and scale. Clusters are renumbered by size after each call.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (row_count, column_count)
            The rows. NaN is a missing value.
        y : object
            Ignored.
        sample_weight : array-like of shape (row_count,), optional
            Non-negative row weights, as in ``dpjax.fit``.

        Returns
        -------
        DPMixture
            This estimator.

        Raises
        ------
        InputError
            If the earlier fit used MCMC, or the batch has a new category.
        """
        if not hasattr(self, "posterior_"):
            return self.fit(X, sample_weight=sample_weight)
        if self.posterior_.elbo is None:
            raise InputError("partial_fit cannot continue a sampler's fit; call fit first.")
        X, representation = self._validate_input(X, reset=False), self.posterior_._representation
        self._incremental_fit, post = (
            self._incremental_fit or IncrementalFit.from_posterior(self.posterior_)
        ).add(
            X,
            self.method if isinstance(self.method, VI) else VI(),
            representation.data.device,
            self.draws,
            self.posterior_._seed,
            bool(self.verbose),
            sample_weight,
        )
        post._set_level(self.posterior_._level)
        return self._set_fitted_attributes(post, post.predict(X, novel=False))

    def _set_fitted_attributes(self, post: Posterior, labels: np.ndarray) -> Self:
        self.posterior_, self.labels_, self.n_components_ = post, labels, len(post.clusters)
        self.weights_ = post.clusters.weight.value / post.clusters.weight.value.sum()
        for name in GAUSSIAN_ATTRIBUTES:
            self.__dict__.pop(name, None)
        if self._is_gaussian:
            self._set_gaussian_attributes(post.clusters.parameters)
        self.converged_, self.lower_bounds_ = post.converged, post.elbo
        self.lower_bound_ = None if post.elbo is None else float(post.elbo[-1])
        sweeps = post.diagnostics.warmup + post.diagnostics.sweeps
        self.n_iter_ = sweeps if post.elbo is None else len(post.elbo)
        if not post.converged:
            warnings.warn(" ".join(post.diagnostics.problems), ConvergenceWarning, stacklevel=3)
        return self

    def fit_predict(
        self, X: TableData, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit the mixture to ``X`` and return ``predict(X)``.

        Parameters
        ----------
        X : table of shape (row_count, column_count)
            The rows to fit.
        y : object, optional
            Ignored.
        sample_weight : array-like of shape (row_count,), optional
            Non-negative row weights, as in ``dpjax.fit``.

        Returns
        -------
        numpy.ndarray of shape (row_count,)
        """
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: TableData) -> np.ndarray:
        """Assign each row to its most probable cluster.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (row_count, column_count)
            The rows. NaN is a missing value.

        Returns
        -------
        numpy.ndarray of shape (row_count,)
            Cluster indices. Unlike those of ``Posterior.predict``, they are never -1.
        """
        rows = self._validate_new_rows(X)
        return self.posterior_.predict(rows, novel=False).astype(np.intp)

    def predict_proba(self, X: TableData) -> np.ndarray:
        """Compute each row's probability of belonging to each cluster.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (row_count, column_count)
            The rows. NaN is a missing value.

        Returns
        -------
        numpy.ndarray of shape (row_count, n_components_)
            Probabilities that sum to 1 in each row.
        """
        rows = self._validate_new_rows(X)
        return self.posterior_.predict_proba(rows, novel=False)

    def predict_class(self, X: TableData) -> np.ndarray:
        """Predict each row's class, after a fit with ``known_labels``.

        Parameters
        ----------
        X : array-like or data frame of shape (row_count, column_count)
            The rows. NaN is a missing value.

        Returns
        -------
        numpy.ndarray of shape (row_count,)
            Values of ``known_labels``, with -1 for a row of no known class.
        """
        rows = self._validate_new_rows(X)
        return self.posterior_.predict_class(rows)

    def score_samples(self, X: TableData) -> np.ndarray:
        """Compute the log posterior predictive density of each row.

        Parameters
        ----------
        X : array-like, data frame or sparse matrix of shape (row_count, column_count)
            The rows. NaN is a missing value.

        Returns
        -------
        numpy.ndarray of shape (row_count,)
            Log densities in the data's units.
        """
        rows = self._validate_new_rows(X)
        return self.posterior_.log_density(rows)

    def score(
        self, X: TableData, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the mean of ``score_samples(X)``.

        Parameters
        ----------
        X : table of shape (row_count, column_count)
            The rows to score.
        y : object, optional
            Ignored.
        sample_weight : array-like of shape (row_count,), optional
            Non-negative row weights, as in ``dpjax.fit``.

        Returns
        -------
        float
        """
        scores = self.score_samples(X)
        weights = None if sample_weight is None else convert_weights(sample_weight, len(scores))
        return float(np.average(scores, weights=weights))

    def sample(self, n_samples: int = 1) -> tuple[TableData, np.ndarray]:
        """Draw rows from the posterior predictive distribution.

        Parameters
        ----------
        n_samples : int, default 1
            The number of rows.

        Returns
        -------
        X : numpy.ndarray, pandas.DataFrame or sparse matrix of shape (n_samples, column_count)
            The rows.
        labels : numpy.ndarray of shape (n_samples,)
            A cluster for each row, drawn from its conditional distribution given the row.
        """
        check_is_fitted(self)
        generator = check_random_state(self.random_state)
        rows = self.posterior_.sample(n_samples, generator.randint(2**31 - 1))
        cumulative = self.posterior_.predict_proba(rows, novel=False).cumsum(1)[:, :-1]
        labels = (cumulative < generator.uniform(size=(n_samples, 1))).sum(1)
        return rows @ self._loadings + self._intercept if self._is_gaussian else rows, labels

    def _validate_new_rows(self, X: TableData) -> TableData:
        check_is_fitted(self)
        return self._validate_input(X, reset=False)

    def _validate_input(self, X: TableData, **options: Any) -> TableData:
        X = convert_to_pandas(X)
        if is_sparse(X) and not isinstance(self.family, families.Multinomial):
            raise InputError(
                "Sparse data need family=dpjax.families.Multinomial(), which is for counts. "
                "For another family, convert them with .toarray()."
            )
        if is_frame(X) and not self._is_gaussian:
            # As one array, the columns would lose their types.
            return validate_data(self, X, skip_check_array=True, reset=options["reset"])
        if not self._is_gaussian and isinstance(X, list):
            X = load_data(X)
        dtype = [np.float64, np.float32] if self._is_gaussian else None
        return validate_data(
            self, X, dtype=dtype, accept_sparse="csr", ensure_all_finite="allow-nan", **options
        )

    def _build_fit_options(self) -> dict[str, Any]:
        if self.covariance_type not in FAMILIES:
            raise InputError(
                f"covariance_type must be 'full' or 'diag', not {self.covariance_type!r}. "
                "For a shared covariance, pass family=dpjax.families.GaussianLocation()."
            )
        if self.family is not None and self.covariance_type != "full":
            raise InputError(f"Pass family or covariance_type={self.covariance_type!r}, not both.")
        prior, seed = self.prior, self.random_state
        if self.weight_concentration_prior is not None:
            if prior is not None:
                raise InputError("Pass prior or weight_concentration_prior, not both.")
            prior = DirichletProcess(self.weight_concentration_prior)
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)
        return {
            "prior": prior,
            "family": FAMILIES[self.covariance_type]() if self.family is None else self.family,
            "deduplicate": resolve_deduplicate(self.deduplicate, self.family),
            "column_types": check_column_types(self.column_types, self.family),
            "merge": resolve_level(
                self.merge, self.cluster_count, should_merge_by_default(self.family, prior)
            )
            is not False,
            "cluster_count": self.cluster_count,
            "chains": self.n_init,
            "seed": seed,
            "progress": bool(self.verbose),
        } | {
            key: getattr(self, key) for key in ("method", "warmup", "draws", "max_sweeps", "device")
        }

    def _regress_excluded_columns(self, X: np.ndarray, modeled: np.ndarray) -> None:
        """Fit X ≈ modeled columns @ loadings + intercept, so that attributes cover all columns."""
        excluded = np.setdiff1d(np.arange(X.shape[1]), modeled)
        self._loadings = (modeled[:, None] == np.arange(X.shape[1])).astype(float)
        self._intercept, self._ridge = np.zeros((2, X.shape[1]))
        if not len(excluded):
            return
        rows = np.ma.masked_invalid(
            X[select_evenly_spaced(len(X), MAX_REGRESSION_ROWS)].astype(float)
        )
        is_varying = np.ma.ptp(rows, 0).filled(0) > 0
        sd, self._intercept[excluded] = (
            np.where(is_varying, rows.std(0), 1),
            rows.mean(0).filled(0)[excluded],
        )
        for column in excluded[is_varying[excluded]]:
            complete_rows = np.ma.compress_rows(rows[:, [*modeled, column]])
            if len(complete_rows):
                mean = complete_rows.mean(0)
                complete_rows = complete_rows - mean
                slopes = (
                    np.linalg.lstsq(complete_rows[:, :-1] / sd[modeled], complete_rows[:, -1])[0]
                    / sd[modeled]
                )
                self._loadings[:, column] = slopes
                self._intercept[column] = mean[-1] - mean[:-1] @ slopes
        self._ridge[excluded] = RIDGE_FRACTION * sd[excluded] ** 2

    def _set_gaussian_attributes(self, parameters: dict[str, Any]) -> None:
        self.means_ = parameters["mean"].value @ self._loadings + self._intercept
        if "covariance" not in parameters:
            self.covariances_ = parameters["sd"].value ** 2 @ self._loadings**2 + self._ridge
            self.precisions_ = 1 / self.covariances_
            self.precisions_cholesky_ = np.sqrt(self.precisions_)
            return
        covariances = self._loadings.T @ parameters["covariance"].value @ self._loadings
        self.covariances_ = covariances + np.diag(self._ridge)
        identity, cholesky_factors = np.eye(len(self._ridge)), np.linalg.cholesky(self.covariances_)
        factors = np.array(
            [
                solve_triangular(cholesky_factor, identity, lower=True).T
                for cholesky_factor in cholesky_factors
            ]
        )
        self.precisions_cholesky_, self.precisions_ = factors, factors @ factors.mT
