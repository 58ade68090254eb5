"""A call in a file: a zip archive of JSON and raw bytes, so that loading it runs no code.

`call.json` describes the arguments. A tensor is a view of one of the "spans" of memory, whose bytes are in `<n>.bytes`.
Where there is also `<n>.blocks`, with a byte for each block, only the blocks that it marks are stored.
"""

from __future__ import annotations

import json
import numbers
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelcat.registry.errors import cause
from kernelcat.registry.files import replacing
from kernelcat.registry.targets import resolve
from kernelcat.serving.storage_views import StorageSpan, view_of
from kernelcat.serving.touched_blocks import BLOCK

SUFFIX, FORMAT, VERSION = ".kcall", "kernelcat call", 1

# The only functions that a file can name.
_FUNCTIONS = {"relative_bias": "kernelcat.ops:relative_bias"}
_DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_BYTES_AT_ONCE = 1 << 26


class SavedCall(NamedTuple):
    """`spec` is the label of the one that failed, `setting` the card and versions, and `faults` what it got wrong."""

    op: str
    spec: str
    setting: str
    faults: str
    batch_invariant: bool
    arguments: dict[str, Any]


def _encoded(value: Any, spans: list[StorageSpan], on_gpu: bool) -> Any:
    if isinstance(value, Tensor):
        view = {"dtype": str(value.dtype).removeprefix("torch."), "shape": value.shape, "strides": value.stride()}
        for number, span in enumerate(spans):
            if any(value is tensor for tensor in span.tensors):
                return {"tensor": view | {"span": number, "offset": span.offset(value)}}
        return {"hollow": view | {"place": _place(value.device, on_gpu)}}
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, numbers.Real) or getattr(value, "shape", None) == ():
        return value.item() if hasattr(value, "item") else value
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [_encoded(item, spans, on_gpu) for item in value]}
    if isinstance(value, (dict, SimpleNamespace)):
        kind, items = ("dict", value) if isinstance(value, dict) else ("object", vars(value))
        return {kind: {name: _encoded(item, spans, on_gpu) for name, item in items.items()}}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": _place(value, on_gpu)}
    if (name := getattr(value, "__name__", "")) in _FUNCTIONS and value is resolve(_FUNCTIONS[name]):
        return {"function": name}
    raise ValueError(f"an argument is a {type(value).__name__}, and a saved call holds no code")


def _place(device: torch.device, on_gpu: bool) -> str:
    """The place "main" is wherever the call is replayed, with a GPU or without."""
    return "meta" if device.type == "meta" else "cpu" if on_gpu and device.type == "cpu" else "main"


def _pieces(data: Tensor, kept: Tensor | None) -> Iterator[tuple[Tensor, Any]]:
    """Parts of `data` of a bounded size, each with the index of what is stored of it."""
    for start in range(0, len(data), _BYTES_AT_ONCE):
        piece = data[start : start + _BYTES_AT_ONCE]
        marks = None if kept is None else kept[start // BLOCK :][: _BYTES_AT_ONCE // BLOCK].to(data.device)
        whole = len(piece) - len(piece) % BLOCK
        if marks is None:
            yield piece, ...
        else:
            yield piece[:whole].view(-1, BLOCK), marks[: whole // BLOCK]
            if whole < len(piece) and marks[-1]:
                yield piece[whole:], ...


def save(path: Path, call: SavedCall, spans: Mapping[StorageSpan, Tensor | None]) -> None:
    """`spans` hold the call's tensors, each with the blocks to keep, or None for all. Only the owner can read it."""
    on_gpu = any(span.tensors[0].device.type != "cpu" for span in spans)
    listed = [{"bytes": len(span), "place": _place(span.tensors[0].device, on_gpu)} for span in spans]
    fields = call._replace(arguments=_encoded(call.arguments, list(spans), on_gpu))._asdict()
    with replacing(path, 0o600) as file, zipfile.ZipFile(file, "w") as archive:
        manifest = {"format": FORMAT, "version": VERSION, **fields, "spans": listed}
        archive.writestr("call.json", json.dumps(manifest, indent=1), zipfile.ZIP_DEFLATED)
        for number, (span, kept) in enumerate(spans.items()):
            if kept is not None:
                archive.writestr(f"{number}.blocks", kept.numpy().tobytes(), zipfile.ZIP_DEFLATED)
            with archive.open(f"{number}.bytes", "w", force_zip64=True) as member:
                for piece, index in _pieces(span.data(), kept):
                    member.write(piece[index].cpu().numpy().tobytes())


def _device(place: str, main: str) -> str:
    return {"main": main, "cpu": "cpu", "meta": "meta"}[place]


def _bytes(member: Any, count: int) -> Tensor:
    if len(data := bytearray(member.read(count))) != count:
        raise ValueError(f"{member.name} is too short")
    return torch.frombuffer(data, dtype=torch.uint8) if count else torch.empty(0, dtype=torch.uint8)


def _span(archive: zipfile.ZipFile, number: int, size: int, device: str) -> Tensor:
    kept = None
    if f"{number}.blocks" in archive.namelist():
        with archive.open(f"{number}.blocks") as member:
            kept = _bytes(member, -(-size // BLOCK)) != 0
    elif archive.getinfo(f"{number}.bytes").file_size != size:
        raise ValueError(f"{number}.bytes does not hold {size} bytes")
    # Blocks that were left out read as NaN, or as the index -1.
    data = torch.full((size,), 0xFF, dtype=torch.uint8, device=device)
    with archive.open(f"{number}.bytes") as member:
        for piece, index in _pieces(data, kept):
            shape = piece.shape if index is ... else torch.Size((int(index.sum()), BLOCK))
            piece[index] = _bytes(member, shape.numel()).view(shape).to(device)
        if member.read(1):
            raise ValueError(f"{member.name} is too long")
    return data


def _decoded(value: Any, spans: list[Tensor], main: str) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        data, dtype = spans[content["span"]], _DTYPES[content["dtype"]]
        return view_of(data, content["offset"], dtype, content["shape"], content["strides"])
    if kind == "hollow":
        device, dtype = _device(content["place"], main), _DTYPES[content["dtype"]]
        return torch.empty_strided(content["shape"], content["strides"], dtype=dtype, device=device)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_decoded(item, spans, main) for item in content)
    if kind in ("dict", "object"):
        items = {name: _decoded(item, spans, main) for name, item in content.items()}
        return items if kind == "dict" else SimpleNamespace(**items)
    if kind == "function":
        return resolve(_FUNCTIONS[content])
    return {"dtype": _DTYPES.__getitem__, "device": lambda place: torch.device(_device(place, main))}[kind](content)


def load(path: str, device: str) -> SavedCall:
    """Raises a ValueError that names the file and its fault."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("call.json"))
            if manifest["format"] != FORMAT:
                raise ValueError(f"its format is {manifest['format']!r}")
            if (version := manifest["version"]) == VERSION:
                listed = enumerate(manifest["spans"])
                spans = [_span(archive, n, span["bytes"], _device(span["place"], device)) for n, span in listed]
                op, spec, setting, faults = (str(manifest[name]) for name in ("op", "spec", "setting", "faults"))
                arguments = dict(_decoded(manifest["arguments"], spans, device))
                return SavedCall(op, spec, setting, faults, bool(manifest["batch_invariant"]), arguments)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror or error}") from None
    except torch.OutOfMemoryError:
        raise ValueError(f"the tensors of {path} do not fit in this card's free memory") from None
    except Exception as error:
        raise ValueError(f"{path} is damaged, or is not a saved call: {cause(error)}") from None
    raise ValueError(f"{path} has version {version}, and this release of kernelcat reads version {VERSION}")
