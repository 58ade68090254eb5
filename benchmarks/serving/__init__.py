"""kernelcat inside vLLM and SGLang: its logits against the engine's own backends, and its speed on a chat workload."""
