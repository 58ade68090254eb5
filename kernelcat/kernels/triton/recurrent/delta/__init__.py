"""The gated delta rule and KDA on a pool of states."""
