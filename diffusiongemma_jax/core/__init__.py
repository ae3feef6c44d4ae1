"""Errors, settings and the registry of components. Nothing here imports JAX."""
