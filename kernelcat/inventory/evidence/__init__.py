"""What is known of each spec on each card: stored results, fingerprints, grades, and the pages printed from them."""
