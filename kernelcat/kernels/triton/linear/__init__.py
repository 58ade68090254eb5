"""Linear-attention kernels: the delta rule and fixed decay."""
