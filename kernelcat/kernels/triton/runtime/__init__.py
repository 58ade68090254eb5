"""The host's side of every kernel: the card, launching, replaying a launch, and compiling ahead of time."""
