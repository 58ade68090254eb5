"""Attention over page tables or plain tensors, in which all options combine, and the ops that fill the pages."""
