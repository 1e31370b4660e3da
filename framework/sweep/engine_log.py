"""Where an engine writes: outside the result folder, as its output may hold secrets."""

import subprocess
import sys
import tempfile
from pathlib import Path

from inferlab.results.files import LOG

# A process of its own, because a run that gets SIGKILL can clean up nothing.
JANITOR = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


class EngineLog:
    """A file that is deleted when this is closed, or when this process ends in any way."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="inferlab-"), LOG)
        self._read = 0
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", JANITOR, self.path.parent],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def new_text(self) -> str:
        """What the engine has written since the last call."""
        with self.path.open("a+b") as log:
            log.seek(self._read)
            text = log.read()
        self._read += len(text)
        return text.decode(errors="replace")

    def close(self) -> None:
        self._janitor.communicate()
