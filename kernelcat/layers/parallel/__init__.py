"""How an attention layer is spread over the ranks of `torch.distributed`."""
