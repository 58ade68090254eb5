"""The names of kernelcat's environment variables. A name that nearly matches one is refused as a misspelling."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from typing import Any

PREFIX = "KERNELCAT_"
KNOWN = ("BACKEND", "BATCH_INVARIANT", "CHECK", "EVIDENCE", "PLUGINS", "SHADOW", "SHADOW_DIR", "TRACE", "TUNING")

_PREFIXED = re.compile(rf"\0{PREFIX}([^\0]*)".encode())


def refuse_misspelt(names: Iterable[Any]) -> None:
    """`names` are those of the environment, as bytes. Sites and Kubernetes set others with our prefix, which pass."""
    for word in map(os.fsdecode, _PREFIXED.findall(b"\0" + b"\0".join(names))):
        if word not in KNOWN and (close := difflib.get_close_matches(word.upper(), KNOWN, n=1, cutoff=0.8)):
            raise ValueError(f"{PREFIX}{word}: kernelcat has no such variable; did you mean {PREFIX}{close[0]}?")
