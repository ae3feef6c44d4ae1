"""The command line: one thin file a command. Heavy imports wait until the flags are known to be good."""
