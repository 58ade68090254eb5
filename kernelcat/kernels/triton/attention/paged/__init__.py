"""The ops on a paged cache or on plain tensors, with all the options of `paged_attention`.

`launchers` describes a call as a `PagedProblem`. On the device, `problem` reads lengths and addresses from it,
`operands` loads queries and keys, `body` runs the main loop over them, and `results` writes the output.
"""
