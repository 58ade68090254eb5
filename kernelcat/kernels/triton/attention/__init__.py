"""Attention: one core, and the ops that are thin launchers over it. docs/internals.md follows a call through them."""
