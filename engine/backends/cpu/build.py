"""Compiles the C++ kernels for this very processor on first use, and keeps the result."""

import ctypes
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferlab.engine.host.machine import cache_folder
from inferlab.engine.jobs import PAGE_TOKENS

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
COMPILERS = ("c++", "g++", "clang++")
FLAGS = (
    "-std=c++17",
    "-O3",
    "-fno-tree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-pthread",
    "-w",
    "-fPIC",
    f"-DPAGE_TOKENS={PAGE_TOKENS}",
)
# Ways to say "this processor", of which the first that the compiler takes is used.
NATIVE = ("-march=native -mprefer-vector-width=512", "-mcpu=native", "-march=native", "")


class BuildError(NotImplementedError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"its CPU kernels could not be built: {cause}")


def load_kernels(targets: Sequence[str] = NATIVE) -> ctypes.CDLL:
    """Raises NotImplementedError, with the cause, where they cannot be built."""
    compiler, macros = _compiler_for(targets)
    sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])]
    digest = hashlib.sha256(b"".join([*sorted(macros.split(b"\n")), *sources, repr(compiler).encode()]))
    name = f"kernels-{digest.hexdigest()[:16]}.so"
    try:
        return _load(compiler, cache_folder() / name)
    except OSError as error:
        log.warning("The CPU kernels are built anew at each start: %s. Set XDG_CACHE_HOME elsewhere.", error)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _load(compiler, Path(scratch, name))
    except OSError as error:
        raise BuildError(f"{error}. Set XDG_CACHE_HOME to a folder that programs may run from.") from error


def _compiler_for(targets: Sequence[str]) -> tuple[list[str], bytes]:
    """The command, and its macros, which name its version and every instruction set that it will use."""
    try:
        command = shlex.split(os.environ.get("CXX", "")) or [next(filter(shutil.which, COMPILERS), "c++")]
    except ValueError as error:
        raise BuildError(f"CXX cannot be read as a command: {error}.") from error
    if not shutil.which(command[0]):
        raise BuildError(f"there is no '{command[0]}'. Install a C++17 compiler, or name one in CXX.")
    compiler = [*command, *FLAGS, *targets[0].split()]
    try:
        return compiler, _run([*compiler, "-E", "-dM", "-x", "c++", os.devnull])
    except BuildError:
        if len(targets) == 1:
            raise
        return _compiler_for(targets[1:])


def _load(compiler: list[str], library: Path) -> ctypes.CDLL:
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # Moved into place whole, as several engines may start at once.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            _build(compiler, Path(scratch, library.name)).replace(library)
    return ctypes.CDLL(str(library))


def _build(compiler: list[str], library: Path) -> Path:
    objects = {f"{library.parent}/{source.stem}.o": str(source) for source in sorted(SOURCES.glob("*.cpp"))}
    with ThreadPoolExecutor() as pool:
        list(pool.map(_run, [[*compiler, "-c", source, "-o", out] for out, source in objects.items()]))
    _run([*compiler, "-shared", "-o", str(library), *objects])
    return library


def _run(command: list[str]) -> bytes:
    try:
        return subprocess.run(command, capture_output=True, check=True).stdout
    except OSError as error:
        raise BuildError(f"{error}.") from error
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        first = next((line for line in lines if "error" in line), lines[0] if lines else "nothing")
        raise BuildError(f"{command[0]} ended with status {error.returncode} and said: {first}") from error
