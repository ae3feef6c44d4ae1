"""`sweep`: grids of runs and sampler settings, with their tables and report."""
