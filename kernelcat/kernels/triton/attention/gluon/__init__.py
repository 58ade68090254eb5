"""What Gluon kernels for any card have in common: the language, the loader of keys, and the units of work."""
