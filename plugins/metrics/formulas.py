"""Compares formulas by their meaning, within a time limit, as a model may write one such as 9^{9^{9^9}}."""

import atexit
import json
import subprocess
import sys
import threading
from functools import cache, lru_cache

TIMEOUT_S = 5
ONE_AT_A_TIME = threading.Lock()


@lru_cache(maxsize=2**14)  # each answer is marked for its own row and for the mean
def have_one_meaning(right: str, given: str) -> bool:
    """Math-Verify's time limit is an alarm, which only a main thread can set. Any other asks a process."""
    if threading.current_thread() is threading.main_thread():
        return _verify(right, given, TIMEOUT_S)
    with ONE_AT_A_TIME:
        process = _verifier()
        assert process.stdin and process.stdout
        print(json.dumps([right, given, TIMEOUT_S]), file=process.stdin, flush=True)
        return bool(json.loads(process.stdout.readline()))


def _verify(right: str, given: str, timeout_s: int) -> bool:
    from math_verify import parse, verify  # it imports SymPy, which takes a second

    parsed = (parse(f"${each}$", parsing_timeout=timeout_s) for each in (right, given))
    return bool(verify(*parsed, timeout_seconds=timeout_s))


@cache
def _verifier() -> "subprocess.Popen[str]":
    """It ends when its input does. In a session of its own, it outlives a Ctrl-C that its caller survives."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", __file__]
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
    atexit.register(process.communicate)
    return process


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(_verify(*json.loads(line))), flush=True)
