"""``BaseResult``: the members that mixture results and latent feature results share."""

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from dpjax.diagnostics.convergence import Diagnostics
from dpjax.posterior.summary import Summary
from dpjax.storage import netcdf

if TYPE_CHECKING:
    import xarray


class BaseResult(ABC):
    """A fitted model that can be checked, summarized and saved.

    Attributes
    ----------
    method : str
        Name of the inference method.
    diagnostics : Diagnostics
        Convergence statistics, and a message for each failed check.
    traces : dict[str, numpy.ndarray]
        Label-invariant quantities, each of shape (chain_count, draw_count).
    provenance : dict or None
        Settings, input files and versions of a result that the ``dpjax`` command produced.
    """

    provenance: dict[str, Any] | None = None

    # Subclasses define these as properties or as dataclass fields. A property that existed at run
    # time would prevent the assignment of a field.
    if TYPE_CHECKING:

        @property
        def method(self) -> str: ...
        @property
        def diagnostics(self) -> Diagnostics: ...
        @property
        def traces(self) -> dict[str, np.ndarray]: ...

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def converged(self) -> bool:
        """Whether ``diagnostics.problems`` is empty. For VI, only the ELBO is checked."""
        return not self.diagnostics.problems

    @abstractmethod
    def summary(self) -> Summary:
        """Summarize the estimates and the diagnostics.

        Returns
        -------
        Summary
            A JSON-serializable dictionary that prints as a report.
        """

    def to_datatree(self) -> "xarray.DataTree":
        """Convert the traces and the estimates to ArviZ's layout.

        Returns
        -------
        xarray.DataTree
            The same groups as in the file that ``save`` writes.
        """
        return self._create_datatree(self._build_arviz_groups())

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the result to one netCDF file, which ``dpjax.load`` and ArviZ open.

        The file of a ``Posterior`` contains the fitted rows, and that of a ``FeaturePosterior``
        does not.

        Parameters
        ----------
        path : str or os.PathLike
            The file to write.
        overwrite : bool, default False
            Whether to replace an existing file.

        Raises
        ------
        InputError
            If ``path`` exists and ``overwrite`` is False.
        """
        groups = self._build_arviz_groups()
        netcdf.write_result(self, groups, self._arviz_attributes, path, overwrite)

    @abstractmethod
    def _build_arviz_groups(self) -> dict[str, netcdf.Group]:
        """Return the variables of each ArviZ group."""

    @property
    def _arviz_attributes(self) -> dict[str, str]:
        return {"inference_library": "dpjax", "method": self.method}

    def _create_datatree(self, groups: dict[str, netcdf.Group]) -> "xarray.DataTree":
        import xarray

        return xarray.DataTree.from_dict(
            {
                name: xarray.Dataset(variables, attrs=self._arviz_attributes)
                for name, variables in groups.items()
            }
        )
