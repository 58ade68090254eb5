"""The `kernelcat` command. It exits with 0 on success, 1 on a bad result, and 2 on a mistake in its use."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

from kernelcat import __version__
from kernelcat.inventory.cli.commands.bench import bench
from kernelcat.inventory.cli.commands.compile import compile_specs
from kernelcat.inventory.cli.commands.docs import docs
from kernelcat.inventory.cli.commands.doctor import doctor
from kernelcat.inventory.cli.commands.explain import explain
from kernelcat.inventory.cli.commands.list import list_specs
from kernelcat.inventory.cli.commands.tune import tune
from kernelcat.inventory.cli.commands.verify import verify_specs
from kernelcat.inventory.cli.commands.warm_up import warm_up_model
from kernelcat.inventory.cli.options import UsageError, parsed
from kernelcat.registry import settings

# Typer does not export the base class of its parser's errors, and some versions bundle their own copy of Click.
_ParserError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="List, explain, verify, compile and time the attention kernels in the catalog.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("list")(list_specs)
app.command()(explain)
app.command("verify")(verify_specs)
app.command("compile")(compile_specs)
app.command()(bench)
app.command("warm-up")(warm_up_model)
app.command()(doctor)
app.command()(docs)
app.command()(tune)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelcat {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _refuse(message: str) -> NoReturn:
    print(f"kernelcat: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        parsed(settings.current)
        status = typer.main.get_command(app).main(words or ["--help"], "kernelcat", standalone_mode=False)
    except UsageError as error:
        _refuse(str(error))
    except _ParserError as error:
        _refuse(error.format_message())
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    sys.exit(status or 0)
