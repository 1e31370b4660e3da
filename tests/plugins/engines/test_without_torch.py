"""Someone who only measures a running server needs neither torch nor transformers."""

import subprocess
import sys
from pathlib import Path

import pytest

from inferlab import ConfigError, Launch
from inferlab.plugins import Builtin, Transformers
from support.scripted_server import ScriptedServer

pytestmark = pytest.mark.slow
# None in sys.modules makes a package look as if it were not installed.
LEAN_RUN = """
import sys
sys.modules.update(torch=None, transformers=None)
from inferlab.cli import run
sys.exit(run(sys.argv[1:]))
"""


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_a_remote_server_is_measured_without_them(tmp_path, tiny_model, has_tokenizer):
    with ScriptedServer(itl_s=0, model=tiny_model if has_tokenizer else "an alias") as server:
        remote = ["engine=remote", f"engine.url={server.url}", "tracking.uri=null"]
        subprocess.run([sys.executable, "-c", LEAN_RUN, *remote], cwd=tmp_path, check=True)
    assert len(server.bodies) >= 32


@pytest.mark.parametrize("engine", [Builtin(), Transformers()], ids=lambda engine: engine.core)
@pytest.mark.parametrize("missing", [["torch"], ["torch", "transformers"]], ids=" ".join)
def test_our_own_engines_say_what_to_install(engine, missing, monkeypatch):
    for package in missing:
        monkeypatch.setitem(sys.modules, package, None)
    advice = f"engine={engine.core} needs .*`pip install {' '.join(missing)}`.*engine=remote"
    with pytest.raises(ConfigError, match=advice):
        engine.start(Launch("m", Path()))
    with pytest.raises(ConfigError, match=advice):
        engine.serve("m")
