"""vLLM's `--attention-backend KERNELCAT`. Start at `backend`."""

import vllm

from kernelcat.engines.versions import require_version

# Before any module here imports what another version may have moved.
require_version("vLLM", vllm.__version__)
