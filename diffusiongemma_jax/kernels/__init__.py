"""The tuned paths. This is the only code that depends on the platform."""
