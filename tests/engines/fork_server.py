"""Imports an engine once, then runs each call in a fork: `python -m tests.engines.fork_server MODULE ...`.

A call is a folder, named by a line on standard input. Its exit status is the answer.
"""

import gc
import importlib
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path


def run_call(folder):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    target, args, kwargs, environment, timeout = pickle.loads((folder / "call").read_bytes())
    signal.alarm(timeout)
    os.environ.update(environment)
    module, function = target.split(":")
    result = getattr(importlib.import_module(module), function)(*args, **kwargs)
    (folder / "result").write_bytes(pickle.dumps(result))


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print as they are imported
    gc.disable()  # imports make little garbage, and collecting it takes a fifth of their time
    for module in sys.argv[1:]:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            try:
                run_call(Path(line.rstrip("\n")))
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)  # without the engine's slow shutdown
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)


if __name__ == "__main__":
    main()
