"""Where kernelcat goes beyond the public interfaces of other libraries. `patches` lists every such place."""
