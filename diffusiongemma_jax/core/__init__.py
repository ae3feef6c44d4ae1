"""Errors, settings and the registry of parts. Nothing here imports JAX."""
