"""The checkpoint interface that the inference drivers use. ``storage`` implements it for files."""

from dpjax.numerics.backend import PyTree


class Checkpoints:
    """The base class of checkpoint stores, which itself stores nothing.

    A state consists of plain containers, NumPy arrays and the classes that ``storage.saved_types``
    lists.
    """

    def load_state(self, name: str) -> PyTree:
        """Load the state that an earlier run wrote last. Each state is returned only once.

        Parameters
        ----------
        name : str
            Name of the phase that asks for its state.

        Returns
        -------
        PyTree or None
            The state, if it was written under ``name``.
        """
        return None

    def has_state(self, name: str) -> bool:
        """Check whether ``load_state`` would return a state for ``name``."""
        return False

    def is_due(self) -> bool:
        """Check whether it is time to write a checkpoint.

        The result depends on the clock, so it must not influence anything other than writing.
        """
        return False

    def write(self, name: str, content: PyTree) -> None:
        """Replace the stored state.

        Parameters
        ----------
        name : str
            Name of the phase that writes.
        content : PyTree
            The state from which that phase can resume.
        """

    @property
    def is_enabled(self) -> bool:
        """Whether ``write`` stores anything."""
        return False


NO_CHECKPOINTS = Checkpoints()
