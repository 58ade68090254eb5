"""The ops whose cached keys are a list of slots, or consecutive rows. All describe a call as a `SlotProblem`."""
