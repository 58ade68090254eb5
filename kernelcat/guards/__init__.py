"""What protects every call, whatever its op: no write into another argument, lost gradient or silent bad index."""
