"""Array types, small-matrix linear algebra, special functions and random variates."""
