"""Inputs for the recurrent ops."""
