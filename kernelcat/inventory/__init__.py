"""The command line, and the verification and timing behind it."""
