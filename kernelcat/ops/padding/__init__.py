"""Moving rows between packed and padded batches."""
