"""Installing again from a clone that has been updated."""

import shutil

from tests.release.packages import install
from tests.support import ROOT


def test_a_removed_module_is_not_installed_again(tmp_path):
    clone = tmp_path / "clone"
    package = clone / "kernelcat"
    package.mkdir(parents=True)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "kernelcat/__init__.py"):
        shutil.copy(ROOT / name, clone / name)

    (package / "old.py").touch()
    assert (install(clone, tmp_path / "first") / "kernelcat/old.py").exists()

    (package / "old.py").rename(package / "new.py")
    installed = install(clone, tmp_path / "second") / "kernelcat"
    assert sorted(path.name for path in installed.iterdir()) == ["__init__.py", "new.py"]
