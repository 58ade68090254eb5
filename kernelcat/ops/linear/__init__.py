"""Linear attention: the gated delta rule, and attention with a fixed decay per head."""
