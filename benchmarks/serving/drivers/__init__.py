"""One module for each engine. `benchmarks.serving.driver` says what it must have."""
