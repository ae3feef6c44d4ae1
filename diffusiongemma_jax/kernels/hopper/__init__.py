"""Pallas kernels for Hopper GPUs, in bfloat16. A block is one warpgroup, which a pipeline feeds from memory.

`kernels.choice` says when they are used. They have no derivatives of their own. Pallas takes a while to import, so
their callers import them on first use. Each is jitted, so that all its calls with the same shapes share one compiled
kernel.
"""
