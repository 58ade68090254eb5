import pytest

from kernelcat import get_kernel
from tests.cuda.show_fallback import OPS
from tests.support import case, python


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("broken", "backend"), [((), "triton"), (("triton",), "cuda"), (("triton", "flashinfer"), "reference")]
)
def test_each_step_of_the_fallback_gives_the_same_answer_and_says_why(broken, backend):
    for op in OPS:
        if not (kernel := get_kernel(f"attention.{op}", backend)).can_use(**case(op)) and backend != "reference":
            pytest.skip(kernel.explain(**case(op)))
    done = python("-m", "tests.cuda.show_fallback", *broken)
    assert done.stdout.count(f"=> {backend} ran: agrees with float64") == len(OPS), done.stdout + done.stderr
    assert ("cannot be imported: ModuleNotFoundError" in done.stdout) == bool(broken)
    assert done.stderr.count("FallbackWarning: falling back") == (len(OPS) if backend == "reference" else 0)
