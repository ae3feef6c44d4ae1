"""Questions about a config that take more than one run of it, or none."""
