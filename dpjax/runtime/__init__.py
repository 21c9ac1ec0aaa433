"""Devices, threads, compilation, tiled data, memory, and progress."""
