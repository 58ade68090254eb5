"""The device code that all attention kernels share. `config` declares what it reads at compile time."""
