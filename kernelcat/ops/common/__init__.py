"""What the families share: the catalog, and the vocabulary of checks, cases, rules and specs."""
