"""Finds the tools that stand in for other vendors' GPUs. CI on Debian must have them all."""

import os
import platform
import shutil
import sys

import pytest


def missing(what, package):
    needed = os.environ.get("CI") == "true" and sys.platform == "linux"
    reason = f"{what} is missing: it comes from {package}"
    if needed and platform.freedesktop_os_release()["ID"] == "debian":
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def program(name, package):
    return shutil.which(name) or missing(name, package)
