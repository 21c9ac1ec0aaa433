"""The exception for invalid input."""


class InputError(ValueError):
    """Invalid data or options.

    The message names the parameter or column, its value, and how to correct it.
    """
