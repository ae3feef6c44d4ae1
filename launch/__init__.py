"""Launchers. Each needs only the standard library, and runs as a script or with `python -m`."""
