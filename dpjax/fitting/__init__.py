"""``fit``, ``fit_many`` and ``prepare``: validation, dispatch, and construction of results."""
