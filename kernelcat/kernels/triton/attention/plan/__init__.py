"""The host side of the core: which kernels and tiles serve a call, and how its work is divided between launches."""
