from typing import NamedTuple

import pytest

from kernelcat.inventory.cli.main import main
from kernelcat.ops.common.catalog import CATALOG
from kernelcat.registry.catalog import Catalog
from tests.inventory import toy


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def prose(self):
        """The output without its line breaks and padding."""
        return " ".join(self.out.split())


@pytest.fixture
def kernelcat(capsys, monkeypatch, tmp_path):
    """Run a command line in this process, at 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("KERNELCAT_EVIDENCE", str(tmp_path / "evidence"))
    for name in ("KERNELCAT_BACKEND", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return Run(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def toy_catalog(monkeypatch):
    """For one test, the global catalog holds the toy op alone."""
    for name, value in vars(Catalog(CATALOG.host)).items():
        monkeypatch.setattr(CATALOG, name, value)
    CATALOG.register_op(toy.OP)
