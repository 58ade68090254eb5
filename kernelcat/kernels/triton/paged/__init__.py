"""`paged_attention` and `attention` on the attention core.

Both `launchers` describe a call as one `problem`, built by `arguments` and compiled by `plans`. On the device,
`requests` reads lengths and addresses from it, `operands` loads queries and keys, `body` sweeps over them, and
`results` writes the output.
"""
