"""The ``dpjax`` command."""
