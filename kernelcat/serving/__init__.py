"""Tools for a process that serves: warm-up, the trace, the shadow mode and saved calls."""
