"""Makes a sweep's folder, and keeps other runs out of it."""

import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from inferlab.contracts.errors import ConfigError
from inferlab.results import files
from inferlab.sweep.earlier_prompts import SENDING
from inferlab.sweep.sweepers import BEST

CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


@contextmanager
def claim_folder(output_dir: str | None, experiment: str) -> Iterator[Path]:
    """The folder is not left behind empty. If its disk fills up, the error says how to resume."""
    time = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    folder = Path(output_dir or Path("outputs", experiment, time)).expanduser().resolve()
    if folder.exists() and not output_dir:
        folder = folder.with_name(f"{time}_{uuid.uuid4().hex[:6]}")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"output_dir: {folder} cannot be made: {error.strerror}") from None
    try:
        _take(folder, lock)
        yield folder
    except OSError as error:
        if error.errno not in CANNOT_WRITE:
            raise
        raise OSError(
            f"cannot write to {error.filename or folder}: {error.strerror}. The finished measurements are "
            f"kept. To resume, make room and run the same command with output_dir={folder}"
        ) from error
    finally:
        os.close(lock)
        with suppress(OSError):
            if not output_dir and not (folder / files.INDEX).exists():  # nobody will resume it
                for marker in folder.glob(f"{SENDING}*"):
                    marker.unlink()
            for path in made:
                path.rmdir()


def _take(folder: Path, lock: int) -> None:
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"output_dir: {folder} cannot be written to")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"output_dir: another run is using {folder}") from None
    except OSError:
        pass  # some network file systems have no locks
    # A sweep writes its index before any summary, so without one they are somebody else's.
    ours = (*files.SUMMARIES, f"{files.CHARTS}/*.svg", BEST)
    taken = [str(path.relative_to(folder)) for name in ours for path in sorted(folder.glob(name))]
    if taken and not (folder / files.INDEX).exists():
        raise ConfigError(
            f"output_dir: {folder} holds no sweep, and a sweep could overwrite its {', '.join(taken[:4])}. "
            "Name a new folder."
        )
