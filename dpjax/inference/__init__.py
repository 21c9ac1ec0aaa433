"""Host-side loops that run the kernels and return plain results."""
