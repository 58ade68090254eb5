"""Run kernelcat inside an installed vLLM or SGLang, beside that engine's own attention backends."""

from __future__ import annotations

import argparse
import importlib.util
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.runner import new_file
from benchmarks.serving import runs
from benchmarks.serving.driver import ENGINES, driver_of
from benchmarks.serving.launcher import Launcher
from benchmarks.serving.results import Report
from benchmarks.serving.table import as_markdown


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    compare = commands.add_parser("compare", help="compare logits, on small models with random weights")
    chat = commands.add_parser("chat", help="time a chat workload on the shape of Llama-3-8B")
    for command, processes in ((compare, 4), (chat, 2)):
        add = command.add_argument
        add("engine", choices=ENGINES)
        add("--json", type=new_file, metavar="FILE", help="save the results here")
        add("--logs", type=Path, default=Path("build/serving"), metavar="DIR", help="gets a log for each job")
        add("--processes", type=int, default=processes, metavar="N", help="engines on the GPU at once")
        add("--timeout", type=float, default=3600, metavar="S", help="seconds for all jobs together")
        add("--tiny", action="store_true", help="tiny models and requests, to try a set-up")
        add("--preload", action="append", default=[], metavar="MODULE", help="each job imports this first")
    compare.add_argument("--only", nargs="+", metavar="NAME", help="only these comparisons")
    chat.add_argument("--seed", type=int, default=0, help="draws the conversations")
    show = commands.add_parser("show", help="print saved results, which needs no GPU")
    show.add_argument("files", nargs="+", type=Path, metavar="FILE")
    return parser


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.command == "show":
        try:
            print(*(as_markdown(Report.load(path)) for path in args.files), sep="\n\n")
        except (OSError, ValueError) as error:
            parser.error(str(error))
        return 0
    if not importlib.util.find_spec(args.engine):
        parser.error(f"{args.engine} is not installed")
    if args.processes < 1:
        parser.error("--processes must be at least 1")

    driver = driver_of(args.engine)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the launcher ends its jobs
    with tempfile.TemporaryDirectory() as work:
        launcher = Launcher(Path(work), args.logs, args.processes, args.timeout, args.preload)
        if args.command == "chat":
            report = runs.chat(args.engine, driver.CHAT, launcher, args.tiny, args.seed)
        else:
            known = {comparison.name: comparison for comparison in driver.COMPARISONS}
            if unknown := set(args.only or ()) - known.keys():
                parser.error(f"no comparison is called {', '.join(sorted(unknown))}; there are {', '.join(known)}")
            report = runs.compare(args.engine, [known[name] for name in args.only or known], launcher, args.tiny)
    if args.json:
        report.save(args.json)
    print(as_markdown(report))
    if report.errors:
        print(f"\nThe jobs' logs are in {args.logs}.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
