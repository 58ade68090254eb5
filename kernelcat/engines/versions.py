"""The engines' versions that the backends serve. An engine's interfaces change with each minor version."""

from __future__ import annotations

SERVED = {"vLLM": "0.36.0", "SGLang": "1.0.1"}


def require_version(engine: str, installed: str) -> None:
    """Refuse an engine whose major or minor version is not that of `SERVED`."""
    served = SERVED[engine]
    if installed.split(".")[:2] != served.split(".")[:2]:
        raise RuntimeError(
            f"kernelcat does not serve {engine} {installed}: install {engine.lower()}=={served}, "
            "or use one of the engine's own attention backends."
        )
