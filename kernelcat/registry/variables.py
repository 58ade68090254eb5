"""The names of kernelcat's environment variables. Any other name with their prefix is taken for a misspelling."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable
from typing import Any

PREFIX = "KERNELCAT_"
KNOWN = ("BACKEND", "BATCH_INVARIANT", "CHECK", "EVIDENCE", "PLUGINS", "SHADOW", "SHADOW_DIR", "TRACE", "TUNING")

# Kubernetes and Docker set these in every container that can reach a service named kernelcat.
_SERVICE_LINK = re.compile(r"(\w+_)?(SERVICE_HOST|(SERVICE_)?PORT(_\w+)?)")
_OURS = re.compile(rf"\0{PREFIX}([^\0]*)".encode())


def refuse_unknown(names: Iterable[Any]) -> None:
    """`names` are those of the environment, as bytes."""
    for word in map(os.fsdecode, _OURS.findall(b"\0" + b"\0".join(names))):
        if word not in KNOWN and not _SERVICE_LINK.fullmatch(word):
            close = difflib.get_close_matches(word.upper(), KNOWN, n=1)
            hint = (
                f"did you mean {PREFIX}{close[0]}?" if close else f"{PREFIX} is followed by one of {', '.join(KNOWN)}"
            )
            raise ValueError(f"{PREFIX}{word}: kernelcat has no such variable; {hint}")
