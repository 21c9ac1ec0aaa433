"""Reading, validation and standardization of input tables."""
