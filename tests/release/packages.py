"""Installing packages as a user would, into folders of their own and without a network."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

PACKAGES = ["kernelcat", "kernelcat_entry_points"]
_SETTINGS = ("PYTHONPATH", "TRITON_INTERPRET", "KERNELCAT_PLUGINS", "PYTEST_ADDOPTS")


def environment_of(path, **environment):
    inherited = {name: value for name, value in os.environ.items() if name not in _SETTINGS}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, path)), "COLUMNS": "200"} | environment


def run(*command, cwd, path=(), status=0, **environment):
    """Run a command away from the checkout, with `path` ahead of the installed packages. Returns its output."""
    variables = environment_of(path, **environment)
    done = subprocess.run(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def pip(verb, *words, cwd):
    return run(sys.executable, "-m", "pip", verb, "--no-deps", "--no-index", "--no-build-isolation", *words, cwd=cwd)


def install(source, site):
    pip("install", "--no-compile", "--target", site, source, cwd=site.parent)
    return site


def copied(name, folder):
    """A copy of a part of the checkout, since building a package leaves files beside its source."""
    leftovers = shutil.ignore_patterns("__pycache__", "build", "*.egg-info")
    return shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
