"""The command line, and the work behind it: evidence, compiling for absent cards, timing and `doctor`."""
