"""The linear-Gaussian Indian buffet model: its kernels, search and result."""
