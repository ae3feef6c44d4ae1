"""Run directories, their checkpoints, and opening any source of weights."""
