"""Builds the package that pyproject.toml describes, each time in a new folder.

By default setuptools builds in `build/` and never clears it. A second `pip install .` from one clone would then also
install the modules that have been removed since the first, and `kernelcat.ops` imports every module that it finds.
"""

import tempfile

from setuptools import setup

with tempfile.TemporaryDirectory() as folder:
    setup(options={"build": {"build_base": folder}})
