"""`paged_attention` and `attention` on the attention core.

Both describe a call as one `problem.Problem`, which `arguments` builds. `requests` reads a request's rows and lengths
from it, `operands` loads its queries and keys, and `body` sweeps over them. `results` writes the output.
"""
