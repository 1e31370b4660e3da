"""What Triton needs beside itself: it builds a small C module to launch kernels with."""

import os
import shutil
import sysconfig
from pathlib import Path


def missing_tools() -> str | None:
    """What to install, if Triton would not find it."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # the first is Debian's
    headers = Path(sysconfig.get_path("include", scheme))
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler, and finds no {' or '.join(compilers)}: install gcc, or name one in CC")
    if not (headers / "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        missing.append(f"Python.h, which is not in {headers}: install Python's headers, such as {package}")
    return ". ".join(f"Triton needs {tool}" for tool in missing) or None
