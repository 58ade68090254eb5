"""The token mixers that attend to a selection of keys."""
