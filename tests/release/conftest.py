import shutil

import pytest

from tests.release.packages import PACKAGES, copied, install, pip, run
from tests.support import ROOT


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    """A git repository with what a build reads, as it stands in the working tree."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    folder = tmp_path_factory.mktemp("repository")
    for package in PACKAGES:
        copied(package, folder)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "--all"], ["commit", "--message", "Release"]):
        run(*git, *words, cwd=folder)
    return folder


@pytest.fixture(scope="session")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, repository, cwd=folder)
    [wheel] = folder.glob("kernelcat-*-py3-none-any.whl")
    return install(wheel, folder / "site")


@pytest.fixture(scope="session")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("git") / "site")
