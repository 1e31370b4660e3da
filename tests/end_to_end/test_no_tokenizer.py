"""A remote server whose tokenizer cannot be had."""

import subprocess
import sys

import pytest

from support.hubs import HUBS, environment
from support.scripted_server import ScriptedServer
from support.sweeps import read_results

# A module that is None in sys.modules cannot be imported, as if it were not installed.
PROGRAM = """
import atexit, sys
sys.modules.update(dict.fromkeys({missing}))
atexit.register(lambda: print("imported:", list(filter(sys.modules.get, ("torch", "transformers")))))
from inferlab.cli import run
sys.exit(run())
"""
LEAN = ["torch", "transformers"]
QUIET = ["tracking.uri=null", "dataset.num_prompts=2"]


def measured(server, hub, tmp_path, missing, *overrides):
    command = [sys.executable, "-c", PROGRAM.format(missing=missing)]
    command += ["engine=remote", f"engine.url={server.url}"]
    with HUBS[hub]() as url:
        # The hub's own client would wait for ever, so a run that ends has stopped waiting by itself.
        env = environment(url, tmp_path / "home") | {"HF_HUB_ETAG_TIMEOUT": "100000"}
        done = subprocess.run([*command, *overrides], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("imported: []\n")
    (index,) = tmp_path.glob("outputs/*/*/sweep.json")
    (result,) = read_results(index.parent)
    assert {reason["code"] for reason in result["verdict"]["reasons"]} <= {"client_lag"}
    return result["metrics"], " ".join(note["message"] for note in result["verdict"]["notes"])


@pytest.mark.parametrize(
    ("hub", "missing", "overrides"), [("404", [], []), ("refusing", LEAN, QUIET), ("silent", LEAN, QUIET)]
)
def test_it_is_measured_with_words_whatever_the_hub_does(tmp_path, hub, missing, overrides):
    with ScriptedServer(model="acme/private-model") as server:
        metrics, notes = measured(server, hub, tmp_path, missing, *overrides)
    prompts = [body["prompt"] for body in server.bodies]
    assert {len(prompt.split()) for prompt in prompts[1:]} == {512}  # the first is the warm-up
    assert len(set(prompts)) == len(prompts)
    assert metrics["total_input_tokens"] == 512 * metrics["completed"] > 0
    assert metrics["total_output_tokens"] == 32 * metrics["completed"]
    assert "the tokenizer 'acme/private-model' cannot be loaded" in notes


def test_a_chat_template_that_needs_transformers_is_done_without(tmp_path, tiny_model):
    with ScriptedServer(model=tiny_model) as server:
        metrics, notes = measured(server, "refusing", tmp_path, LEAN, "client=chat", *QUIET)
    assert metrics["total_input_tokens"] == 2 * 512
    assert "needs transformers" in notes
