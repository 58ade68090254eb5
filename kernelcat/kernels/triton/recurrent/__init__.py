"""The kernels of the recurrent layers, which keep their states in a pool."""
