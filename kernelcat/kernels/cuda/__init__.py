"""Adapters that give FlashInfer the catalog's signatures and conventions."""
