"""A Vulkan device that is too weak is refused, with the features that it lacks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from vendor_tools import missing

MANIFEST = Path(__file__).parents[2] / ".venv/swiftshader/vk_swiftshader_icd.json"
LACKED = "it lacks shaderInt64, shaderInt16, storageBuffer16BitAccess, shaderInt8, storageBuffer8BitAccess"


@pytest.mark.parametrize(("arguments", "status"), [("devices", 0), ("check --device vulkan --op add", 2)])
def test_the_missing_features_are_named(arguments, status):
    if not MANIFEST.exists():
        missing("SwiftShader", "scripts/setup-swiftshader")
    environment = {**os.environ, "VK_ICD_FILENAMES": str(MANIFEST), "VK_DRIVER_FILES": str(MANIFEST)}
    command = [sys.executable, "-m", "opwright", *arguments.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    (line,) = (line for line in (result.stdout + result.stderr).splitlines() if "SwiftShader" in line)
    assert line.endswith(f"is ruled out: {LACKED}") and result.returncode == status
