"""What protects every call, whatever its op: no write into another argument, and no gradient lost in silence."""
