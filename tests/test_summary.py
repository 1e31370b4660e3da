"""Tests that skip for want of the shared data are named where nobody can miss it."""

import shutil
import subprocess
import sys
from pathlib import Path

SKIPS = "import pytest\ndef test_a(): pytest.skip()\n@pytest.mark.skip\ndef test_b(): pass\n"
USES_DATA = "SHARED_DATA = None\n"
FILES = {
    "test_traces.py": USES_DATA + SKIPS,
    "test_whole.py": USES_DATA + "import pytest\npytest.skip(allow_module_level=True)\n",
    "test_present.py": USES_DATA + "def test_a(): pass\n",
    "test_gpu.py": SKIPS,
}


def test_the_summary_names_once_each_file_that_lacked_its_data(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--disable-plugin-autoload", "-p", "xdist", "-n", "2"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    _, summary = printed.split("NOT TESTED")
    named = [line.strip() for line in summary.splitlines() if ".py" in line]
    assert named == ["test_traces.py: 2 skipped", "test_whole.py: 1 skipped"]
