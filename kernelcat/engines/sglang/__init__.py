"""SGLang's `--attention-backend kernelcat`. The launcher uses `settings`, and each scheduler starts at `factory`."""

from typing import NoReturn

import sglang

from kernelcat.engines.versions import require_version

NAME = "kernelcat"

# Before any module here imports what another version may have moved.
require_version("SGLang", sglang.__version__)


def refuse(what: str, instead: str = "--attention-backend triton") -> NoReturn:
    raise ValueError(f"kernelcat does not serve {what}: use {instead} instead.")
