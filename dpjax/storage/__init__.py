"""Serialization of results and checkpoints."""
