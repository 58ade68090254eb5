"""Special cases of attention. Each describes its requests to the core, which does the rest."""
