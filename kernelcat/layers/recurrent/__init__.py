"""The token mixers that keep a state of fixed size for each request."""
