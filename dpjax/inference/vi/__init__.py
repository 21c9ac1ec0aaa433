"""Coordinate ascent, the move search, and restarts."""
