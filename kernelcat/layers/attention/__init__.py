"""The attention modules and their parts."""
