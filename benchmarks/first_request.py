"""How long `run engine=remote engine.url=URL` takes to send its first request, with no tokenizer."""

import queue
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.hubs import HUBS, environment
from support.scripted_server import ScriptedServer
from support.sweeps import RUN

REPEATS = 3


def first_request_s(hub_url: str) -> float:
    """From the start of the command, in a new folder and with an empty cache of the hub's files."""
    arrivals_s = queue.SimpleQueue()

    async def note_arrival(request, body):
        arrivals_s.put(time.perf_counter())

    server = ScriptedServer(model="acme/private-model", script=note_arrival)
    with tempfile.TemporaryDirectory() as scratch, server:
        command = [RUN, "engine=remote", f"engine.url={server.url}"]
        env, began_s = environment(hub_url, scratch), time.perf_counter()
        with subprocess.Popen(command, cwd=scratch, env=env, stderr=subprocess.DEVNULL) as run:
            try:
                return arrivals_s.get(timeout=120) - began_s
            finally:
                run.kill()


def main() -> None:
    for name, hub in HUBS.items():
        with hub() as url:
            times_s = sorted(first_request_s(url) for _ in range(REPEATS))
        print(f"{name} hub: {', '.join(f'{time_s:.2f}' for time_s in times_s)} s")


if __name__ == "__main__":
    main()
