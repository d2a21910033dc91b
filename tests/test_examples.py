"""Each example runs as a user would run it. They assert their own results."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import opwright as ow

FOLDER = Path(__file__).parents[1] / "examples"
SHOWN = {
    "fused_function.py": r"rms_norm.*linear(?s:.*)difference from NumPy",
    "check_foreign_kernel.py": r"(?si)naive_sigmoid.*nan.*careful_sigmoid",
    "custom_operator.py": r"cpu: \[1\. 3\. 5\. 7\. 9\.\], [1-9]\d* trials passed",
    "speak.py": r"speech\.wav: [2-4]\.\d s of speech",
}


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*.py")))
def test_an_example_runs(tmp_path, name):
    if name == "speak.py" and not shutil.which("espeak-ng"):
        pytest.skip("left out: espeak-ng is not installed")
    result = subprocess.run([sys.executable, FOLDER / name], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and re.search(SHOWN[name], result.stdout), result.stdout + result.stderr
    if name == "custom_operator.py":
        assert set(re.findall(r"(?m)^[a-z]+", result.stdout)) == {device.backend for device in ow.devices()}
    if name == "speak.py":  # the voice draws new noise each time, and a small Whisper may mishear a word or two
        heard = re.findall(
            r"[a-z]+", ow.models.load("openai/whisper-tiny", "cpu").transcribe(tmp_path / "speech.wav").lower()
        )
        assert len({"the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"} - set(heard)) <= 2, heard
