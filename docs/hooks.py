"""MkDocs hooks that make a site of pages which are written to be read in the repository."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_DOCS = Path(__file__).resolve().parent
# The site's pages that lie outside docs/, by their names in the site.
_OUTSIDE = {
    "index.md": _DOCS.parent / "README.md",
    "benchmarks.md": _DOCS.parent / "benchmarks/README.md",
    "changelog.md": _DOCS.parent / "CHANGELOG.md",
    "contributing.md": _DOCS.parent / "CONTRIBUTING.md",
}
_LINK = re.compile(r"\[([^\[\]]+)\]\((?!\w+://)([^)#\s]+)(#[^)]*)?\)")


def _pages_in(nav: Any) -> list[str]:
    if isinstance(nav, str):
        return [nav]
    return [page for item in (nav.values() if isinstance(nav, dict) else nav) for page in _pages_in(item)]


def on_files(files: Files, config: Any) -> Files:
    """Add the pages from outside docs/. No page is left out of the navigation."""
    for name, path in _OUTSIDE.items():
        files.append(File.generated(config, name, content=path.read_text(encoding="utf-8")))
    listed = _pages_in(config.nav)
    if rest := [file.src_uri for file in files.documentation_pages() if file.src_uri not in listed]:
        config.nav.append({"More": rest})
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """A link to a file of the repository that the site lacks becomes its text. A broken link stays, to be reported."""
    folder = _OUTSIDE[page.file.src_uri].parent if page.file.src_uri in _OUTSIDE else _DOCS
    names = {path: name for name, path in _OUTSIDE.items()}

    def rewritten(link: re.Match[str]) -> str:
        target = (folder / link[2]).resolve()
        if target in names or target.is_relative_to(_DOCS):
            return f"[{link[1]}]({names.get(target) or target.relative_to(_DOCS)}{link[3] or ''})"
        return link[1] if target.exists() else link[0]

    return _LINK.sub(rewritten, markdown)
