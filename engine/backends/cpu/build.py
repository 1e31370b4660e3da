"""Compiles the C++ kernels for this very processor on first use, and keeps the result."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent
FLAGS = (
    "-std=c++17",
    "-O3",
    "-fno-tree-vectorize",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fopenmp",
    "-w",
    "-fPIC",
)


def load_kernels(target: Sequence[str] = ("-march=native",)) -> ctypes.CDLL:
    """Raises NotImplementedError, with the cause, where they cannot be built."""
    compiler = [os.environ.get("CXX", "c++"), *FLAGS, *target]
    try:
        # The compiler's own macros name its version and every instruction set that it will use.
        macros = _run([*compiler, "-E", "-dM", "-x", "c++", os.devnull])
        sources = [path.read_bytes() for path in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")])]
        digest = hashlib.sha256(b"".join([*sorted(macros.split(b"\n")), *sources, repr(compiler).encode()]))
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inferlab"
        library = folder / f"kernels-{digest.hexdigest()[:16]}.so"
        if not library.exists():
            _build(compiler, library)
        return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError) as error:
        raise NotImplementedError(
            f"its CPU kernels could not be built ({error}). Install a C++17 compiler with OpenMP, "
            "such as g++, or name one in CXX."
        ) from error


def _build(compiler: list[str], library: Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    # Moved into place whole, as several engines may start at once.
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch) / library.name
        objects = {f"{scratch}/{source.stem}.o": str(source) for source in sorted(SOURCES.glob("*.cpp"))}
        with ThreadPoolExecutor() as pool:
            list(pool.map(_run, [[*compiler, "-c", source, "-o", out] for out, source in objects.items()]))
        _run([*compiler, "-shared", "-o", str(built), *objects])
        built.replace(library)


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
