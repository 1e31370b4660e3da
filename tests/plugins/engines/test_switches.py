"""`engine.flags.NAME=true,false` turns a server's setting on and off, however the server spells that."""

import argparse
import json
import sys

import pytest

from inferlab import ConfigError, Launch
from inferlab.plugins import CommandEngine
from inferlab.plugins.engines.switches import spell

# Its cache is on by default. Like vLLM, it lists its flags only for --help=all. It prints what it understood.
SERVER = """
import argparse, http.server, json, sys
parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--cache", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--flash", choices=["on", "off", "auto"], default="auto")
parser.add_argument("--eager", action="store_true")
if "--help" in sys.argv:
    sys.exit(print("Use `--help=all` to see every flag."))
given = parser.parse_args([argument.removesuffix("=all") for argument in sys.argv[1:]])
print(json.dumps([given.cache, given.flash, given.eager]), flush=True)
http.server.HTTPServer(("127.0.0.1", given.port), http.server.BaseHTTPRequestHandler).serve_forever()
"""
# In the layouts of llama.cpp, Click, clap and Abseil.
HELP = """
-fa,   --flash-attn [on|off|auto]       how to attend (default: 'auto')
-kvo,  --kv-offload, -nkvo, --no-kv-offload
                                        keys and values on the GPU (default: enabled)
--cpu-strict <0|1>                      pin the threads (default: 0)
--mlock                                 keep the weights in memory, unless there is
                                        --no-mlock among the settings of old
--no-host                               use no buffer of the host
--ui, --no-ui                           [OLD: see --page/--no-page] a page
--host HOST                             where to listen
--warm                                  one empty step at the start (default:
                                        enabled)
  --graphs / --no-graphs  Capture steps.
  --fuse BOOLEAN          Fuse kernels.
      --trust <TRUST>
          Run the model's code

          [possible values: true, false]
  --[no]chunk: cut prompts
"""


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("flash-attn", "--flash-attn on", "--flash-attn off"),
        ("kv-offload", "--kv-offload", "--no-kv-offload"),
        ("no-kv-offload", "--no-kv-offload", "--kv-offload"),
        ("cpu-strict", "--cpu-strict 1", "--cpu-strict 0"),
        ("mlock", "--mlock", ""),
        ("no-host", "--no-host", ""),
        ("ui", "--ui", "--no-ui"),
        ("graphs", "--graphs", "--no-graphs"),
        ("fuse", "--fuse true", "--fuse false"),
        ("trust", "--trust true", "--trust false"),
        ("chunk", "--chunk", "--nochunk"),
    ],
)
def test_the_spelling_is_read_from_the_help(name, on, off):
    assert [spell(name, is_on, HELP, []) for is_on in (True, False)] == [on.split(), off.split()]


@pytest.mark.parametrize(
    ("name", "attribute"),
    [
        ("enable_prefix-caching", "enable_prefix_caching"),
        ("eager", "eager"),
        ("radix-cache", "radix"),
        ("enable-overlap", "overlap"),
        ("mmap", "mmap"),
        ("fuse", "fuse"),
    ],
)
def test_argparse_understands_what_was_read_from_its_help(name, attribute):
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--eager", "-e", action="store_true", help="KV stays as it is")
    parser.add_argument("--disable-radix-cache", dest="radix", action="store_false", help="reuse nothing")
    parser.add_argument("--disable-overlap", dest="overlap", action="store_false")
    parser.add_argument("--no-mmap", dest="mmap", action="store_false")
    parser.add_argument("-f", "--fuse", choices=["True", "False"], default="True", help="fuse kernels")
    for is_on in (True, False):
        understood = parser.parse_args(spell(name, is_on, parser.format_help(), []))
        assert str(getattr(understood, attribute)) == str(is_on)


@pytest.mark.parametrize(
    ("name", "argv", "why"),
    [
        ("cache", [], "lists no --cache"),
        ("host", [], "takes a value"),
        ("warm", [], "is on unless"),
        ("mlock", ["serve", "--mlock"], "engine.argv holds --mlock"),
    ],
)
def test_what_the_help_does_not_tell_is_not_guessed(name, argv, why):
    with pytest.raises(ConfigError, match=f"^engine.flags.{name}: .*{why}.*engine.flags.{name}=null"):
        spell(name, False, HELP, argv)


@pytest.mark.parametrize(
    ("flags", "understood"),
    [
        ({"cache": False, "flash": False, "eager": False}, [False, "off", False]),
        ({"cache": True, "flash": True, "eager": True}, [True, "on", True]),
    ],
)
def test_a_server_gets_what_was_asked(tmp_path, flags, understood):
    log = tmp_path / "engine.log"
    with CommandEngine([sys.executable, "-c", SERVER, "{port}"], flags).start(Launch("m", log)):
        said = [json.loads(line) for line in log.read_text().splitlines() if line.startswith("[")]
    assert said == [understood]


def test_a_server_that_serves_when_asked_for_help_is_stopped_and_nothing_is_measured(tmp_path):
    deaf = SERVER.replace('"--help" in sys.argv', "False").replace("sys.argv[1:]", "sys.argv[1:2]")
    engine = CommandEngine([sys.executable, "-c", deaf, "{port}"], {"cache": False})
    with pytest.raises(ConfigError, match="lists no --cache"), engine.start(Launch("m", tmp_path / "log")):
        pass
