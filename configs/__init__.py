"""The built-in configs. Each is a few lines on top of `base`."""
