"""The model families that `attention_layers` knows, as data."""
