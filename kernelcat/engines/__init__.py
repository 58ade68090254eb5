"""Attention backends for vLLM and SGLang, on the public API. Each folder imports its engine."""
