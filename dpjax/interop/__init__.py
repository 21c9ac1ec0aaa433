"""Adapters to the interfaces of other libraries. Each module is imported on demand."""
