"""R-hat, effective sample size, agreement between chains, and convergence checks."""
