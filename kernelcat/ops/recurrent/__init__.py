"""Recurrent layers on a pool of states."""
