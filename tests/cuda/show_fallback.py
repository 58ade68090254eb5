"""`python -m tests.cuda.show_fallback [PACKAGE...]`: one call of each core op, as if those packages were broken."""

import os
import sys

OPS = ("extend_attention_fwd", "decode_attention_fwd", "context_attention_fwd", "merge_state_triton")


def main():
    os.environ.setdefault("FLASHINFER_DISABLE_JIT", "1")
    sys.modules.update(dict.fromkeys(sys.argv[1:]))  # importing a name that maps to None fails

    from kernelcat import get_kernel
    from kernelcat.ops.common.cases import cases_of
    from kernelcat.verification.verify import differences, expected_results, results_of
    from tests.support import case

    for name in OPS:
        kernel, call = get_kernel(f"attention.{name}"), case(name)
        op, cases = kernel.op, cases_of(kernel.op)
        print(kernel.explain(**call))
        got = results_of(op, cases, call, kernel(**call))
        faults = differences(op, cases, call, got, expected_results(op, cases, case(name)))
        print(f"=> {kernel.select(**call).backend} ran: {'; '.join(faults) or 'agrees with float64'}\n", flush=True)


if __name__ == "__main__":
    main()
