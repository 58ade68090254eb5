"""Whether the installed Triton can compile for a card. Run as a script, this file tries that.

Both its LLVM and its ptxas must know the card, and LLVM ends the process when it does not. So the trial has its own.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys

ALWAYS_KNOWN = frozenset({75, 80, 86, 87, 89, 90, 100, 103, 120, 121})
"""The cards that every supported Triton compiles for. They need no trial, which takes a second or two."""


@functools.cache
def refusal(sm: int) -> str | None:
    """Why Triton cannot compile for the card, such as 110 for sm110, or None if it can."""
    if sm in ALWAYS_KNOWN:
        return None
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    trial = subprocess.run([sys.executable, __file__, str(sm)], env=environment, capture_output=True, errors="replace")
    if trial.returncode == 0:
        return None
    complaints = re.findall(r"^.*(?:fatal +:|LLVM ERROR:|Error:).*$", trial.stderr, re.MULTILINE)
    cause = " ".join(complaints[-1].split())[:200] if complaints else f"exit status {trial.returncode}"
    return f"needs a Triton that can compile for sm{sm}, and the installed one cannot ({cause})"


if __name__ == "__main__":
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def total(numbers: tl.tensor) -> None:
        tl.store(numbers, tl.sum(tl.load(numbers + tl.arange(0, 128))))

    source = triton.compiler.ASTSource(total, {"numbers": "*fp32"})
    triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), {"enable_fp_fusion": True})
