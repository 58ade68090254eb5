"""The ops whose keys need a problem type of their own."""
