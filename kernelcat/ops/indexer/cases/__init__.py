"""Inputs for the indexer's ops."""
