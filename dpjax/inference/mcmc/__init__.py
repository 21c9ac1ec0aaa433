"""Chain initialization and execution, warm-up, the stopping rule, and stored draws."""
