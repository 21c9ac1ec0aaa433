"""The tasks of the ``accelerator`` section. Each runs in its own process, on JAX's first device."""
