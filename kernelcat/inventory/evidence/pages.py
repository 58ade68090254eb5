"""The manual's pages that are printed from declarations. They cover kernelcat's own ops and kernels, on any machine."""

from __future__ import annotations

import inspect
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from kernelcat.compat import patches
from kernelcat.inventory.dtype_names import dtypes_of
from kernelcat.inventory.evidence import store
from kernelcat.inventory.evidence.grades import MEANINGS, Grade, Grader, settings_of
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.device import CARDS, Device
from kernelcat.registry.op import Op
from kernelcat.registry.spec import KernelBackend, KernelSpec

_NOTICE = "<!-- Printed by `kernelcat docs`. Edit the declarations in the source, not this file. -->"
_TITLES = {"rope": "RoPE", "slots": "Attention over slot lists"}


def _family(op: Op) -> str:
    family = op.reference.__module__.split(".")[2]
    return _TITLES.get(family, family.capitalize())


def _families() -> Iterator[tuple[str, list[Op]]]:
    ops = sorted((op for op in CATALOG.ops() if op.reference.__module__.startswith("kernelcat.ops.")), key=_family)
    return ((family, list(members)) for family, members in itertools.groupby(ops, _family))


def _kernels(op: Op) -> list[KernelSpec]:
    specs = CATALOG.list_kernels(op.name)
    return [s for s in specs if s.target.startswith("kernelcat.") and s.backend is not KernelBackend.REFERENCE]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _signature(op: Op) -> str:
    bare = [parameter.replace(annotation=parameter.empty) for parameter in op.signature.parameters.values()]
    text = f"{op.short_name}{inspect.Signature(bare)}"
    return "```text\n" + textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def _meaning(op: Op) -> str:
    """The docstring, with the blank line that Markdown needs before a list."""
    return re.sub(r"(?m)^(?![-\d] |\d\. | )(.+)\n(?=- |1\. )", "\\1\n\n", inspect.getdoc(op.reference) or "")


def _kernel_row(op: Op, spec: KernelSpec) -> Sequence[str]:
    lacking = [feature.name for feature in op.features if feature.name not in spec.features]
    promises = ["CUDA graphs"] * spec.graph_safe + ["batch-invariant"] * spec.batch_invariant
    needs = "; ".join(rule.text for rule in spec.can_use).replace("*", r"\*").replace("<", "&lt;")
    declines = "every option" if len(lacking) == len(op.features) > 1 else _codes(lacking)
    return f"`{spec.label}`", spec.devices, "; ".join(dtypes_of(spec)), declines, needs, ", ".join(promises)


def _entry(op: Op) -> Iterator[str]:
    yield from (f"### {op.short_name}", _signature(op), _meaning(op))
    facts = {"Writes": op.writes, "Scratch": op.scratch, "Options": [feature.name for feature in op.features]}
    if lines := [f"**{title}:** {_codes(names)}." for title, names in facts.items() if names]:
        yield " ".join(lines)
    header = "Kernel", "Devices", "Dtypes", "Declines", "Needs", "Promises"
    kernels = _kernels(op)
    yield _table(header, (_kernel_row(op, spec) for spec in kernels)) if kernels else "Only the reference runs it."


def _reference() -> Iterator[str]:
    yield "# Op reference"
    yield (
        "Import an op from `kernelcat.ops`. Its kernels are listed in the order tried, and its PyTorch reference\n"
        "takes what they all decline. [The support table](support.md) grades them on each card."
    )
    for family, ops in _families():
        yield f"## {family}"
        yield from (block for op in ops for block in _entry(op))


def _support() -> Iterator[str]:
    grader, devices = Grader([store.SHIPPED]), [Device.named(card) for card in CARDS]
    families = {
        family: {(op, spec): grader.grades(spec, devices) for op in ops for spec in _kernels(op)}
        for family, ops in _families()
    }
    every: list[Grade] = [grade for rows in families.values() for row in rows.values() for grade in row.values()]

    yield "# Support table"
    yield (
        "The evidence for each kernel on each card, from the results of `compile` and `verify` that ship in the\n"
        "package. An empty cell means that the kernel is never selected there; the reference runs on every card.\n"
        "The numbers are the versions of Triton or FlashInfer with which a grade was earned.\n"
        "[Evidence](evidence.md) says what the grades cover, and how to record your own."
    )
    legend = ((word, text, settings_of(every, word)) for word, text in MEANINGS.items())
    yield _table(("Grade", "Meaning", "Obtained with"), legend)
    for family, rows in families.items():
        yield f"## {family}"
        yield _table(
            ("Op", "Kernel", *CARDS),
            (
                (f"[{op.short_name}](ops.md#{op.short_name})", f"`{spec.label}`", *(str(row.get(c, "")) for c in CARDS))
                for (op, spec), row in rows.items()
            ),
        )


def _patches() -> Iterator[str]:
    yield "# Patches of other libraries"
    yield (
        "kernelcat changes another library only where that has a fault or lacks a hook. `import kernelcat` changes\n"
        "nothing, and `kernelcat doctor` lists the patches that your versions need. Check this page when a library\n"
        "behaves differently beside kernelcat."
    )
    yield _table(
        ("Patch", "Versions", "What it changes", "Where it acts", "Without it"),
        ((p.name, f"`{p.library}{p.versions}`", p.changes, p.acts, p.fault) for p in patches.PATCHES.values()),
    )
    yield "## Private names that are only used"
    yield _table(("Library", "Names", "Purpose"), ((u.library, u.names, u.purpose) for u in patches.PRIVATE_USES))
    yield "## Other versions and cards"
    yield (
        f"With a Triton outside `{patches.TESTED_TRITON}`, every launch takes Triton's own path, which costs more\n"
        "host time. So does every launch while a profiler has set a launch hook. The engines' backends refuse other\n"
        "versions than those above."
    )
    yield (
        "For a card that not every supported Triton knows, such as sm110 or sm107, selection first compiles a small\n"
        "kernel in a process of its own. If that fails, Triton's kernels decline with the compiler's message, and\n"
        "the next backend serves the call."
    )
    yield "## Adding or removing a patch"
    yield (
        "Declare it in `kernelcat/compat/patches.py`, and give it a probe in `tests/compat`, or for an engine in its\n"
        "`faults.py` in `tests/engines`. The tests fail for a patch or a private name that is not declared, and for a\n"
        "version that no longer has the fault."
    )


def _models() -> Iterator[str]:
    from kernelcat.layers.models.table import FAMILIES, READ_AS  # which loads the plug-ins

    yield "# Models"
    yield (
        "[`attention_layers`](layers.md) builds the token mixers of these models. A multimodal model goes by the\n"
        "`model_type` in its `text_config`, and only its language model is covered. To see the kernels that would\n"
        "serve a model on a card, and anything that is missing there, use [`explain --model`](cli.md#a-whole-model):"
    )
    yield "```sh\nkernelcat explain --model Qwen/Qwen3-0.6B --sm 86\n```"
    rows = []
    for name, family in sorted(FAMILIES.items()):
        mixers = dict.fromkeys(recipe.mixer.__name__ for recipe in family.recipes.values() if recipe)
        others = [other for other, read_as in READ_AS.items() if read_as == name]
        rows.append((family.title, _codes([name, *others]), _codes(mixers)))
    yield _table(("Models", "`model_type`", "Token mixers"), rows)


def printed() -> dict[str, str]:
    """Each page's text, by file name."""
    pages = {"ops.md": _reference(), "support.md": _support(), "patches.md": _patches(), "models.md": _models()}
    return {name: "\n\n".join([next(blocks), _NOTICE, *blocks]) + "\n" for name, blocks in pages.items()}
