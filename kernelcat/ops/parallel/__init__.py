"""Context parallelism: dealing tokens to ranks, and combining the ranks' partial attention results."""
