"""Integer bookkeeping round attention: lengths, offsets, positions and page tables."""
