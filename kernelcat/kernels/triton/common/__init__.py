"""Device functions and argument types that kernels of several families share."""
