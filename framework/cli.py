"""The commands `run` and `inferlab`. Each imports what it needs when it runs, so that --help is quick."""

import argparse
import gc
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from textwrap import indent

import yaml

from inferlab.contracts.errors import ConfigError, EngineError

RUN_EPILOG = """\
examples:
{examples}
`inferlab plugins` lists the experiments, plugins and presets, with their options.
Exit status: 0 every point ran; 1 a point failed, or was invalid under strict=true; 2 bad config or input.
"""


def run(argv: Sequence[str] | None = None) -> int:
    texts = yaml.safe_load(files("inferlab.conf").joinpath("help.yaml").read_text(encoding="utf-8"))
    parser = argparse.ArgumentParser(
        "run",
        description="Measure an LLM engine at one point, or sweep it over many.",
        epilog=RUN_EPILOG.format(examples=indent(texts["examples"], "  ")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="in Hydra's grammar; A,B sweeps a key"
    )
    parser.add_argument("-m", "--multirun", action="store_true", help="as in Hydra, but never needed")
    parser.add_argument("-c", "--cfg", choices=["job"], help="print each point's config, and measure nothing")
    _add_version(parser)
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        from inferlab.config.listing import advice_for_flags

        parser.error(advice_for_flags(unknown, texts["flags"], texts["flag_prefix"]))
    return _exit_status(_show_config if arguments.cfg else _run, arguments)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "inferlab", description="Probe a server, serve a model, or work with the results of `run`."
    )
    _add_version(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], int], text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(action=action)
        return subparser

    serve = command("serve", _serve, "serve a model over OpenAI's routes")
    serve.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help="such as model=NAME engine.port=8000"
    )
    _add_probe_arguments(command("probe", _probe, "find out what a server can do, and save its profile"))
    command("plugins", _plugins, "list the plugins with their packages and options, and the experiments")
    compare = command(
        "compare", _compare, "say whether B is better or worse than A, or how far a prediction was off"
    )
    compare.add_argument("a", type=Path, metavar="A", help="the folder of a sweep or a point")
    compare.add_argument(
        "b", type=Path, nargs="?", metavar="B", help="another; without it, A's points against their baseline"
    )
    compare.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="compare this metric; may be repeated; `all` for all",
    )
    compare.add_argument(
        "--fail-if-worse",
        action="append",
        default=[],
        metavar="[METRIC=]PERCENT",
        help="exit with 1 if B is surely worse by more than this; may be repeated",
    )
    compare.add_argument("--format", choices=["text", "markdown", "json"], default="text")
    command("report", _report, "rebuild report.html and the summaries").add_argument(
        "dir", type=Path, metavar="DIR"
    )
    sync = command("sync", _sync, "log a sweep's folder to MLflow, with no duplicates")
    sync.add_argument("dir", type=Path, metavar="DIR")
    sync.add_argument(
        "--uri", help="default: MLFLOW_TRACKING_URI, else the sweep's own, else outputs/mlflow.db"
    )
    sync.add_argument("--experiment", metavar="NAME", help="default: the sweep's own")
    arguments, unread = parser.parse_known_args(argv)
    # Before Python 3.12, argparse takes B for absent as soon as an option follows A.
    if getattr(arguments, "b", "") is None and unread and not unread[0].startswith("-"):
        arguments.b = Path(unread.pop(0))
    if arguments.action is _probe:  # the same holds for overrides that follow an option
        while unread and not unread[0].startswith("-"):
            arguments.overrides.append(unread.pop(0))
    if unread:
        parser.error(f"unrecognized arguments: {' '.join(unread)}")
    return _exit_status(arguments.action, arguments)


def _add_probe_arguments(probe: argparse.ArgumentParser) -> None:
    add = probe.add_argument
    add("url", nargs="?", metavar="URL", help="the address of one replica, such as http://127.0.0.1:8000")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as model=NAME engine.api_key_env=VARIABLE")
    add("--out", type=Path, metavar="DIR", help="where the profile goes; default: outputs/probe/<time>")
    add("--seconds", type=float, metavar="N", help="the longest that it may take; default: 120")
    add(
        "--max-tokens",
        type=int,
        metavar="N",
        help="the most tokens of prompts and answers together; default: 2000000, or 200000 for a hosted API",
    )
    add("--yes", action="store_true", help="do not ask before loading a hosted API")
    add(
        "--add",
        type=Path,
        action="append",
        default=[],
        metavar="RESULTS",
        help="also fit to this sweep of the same server; with no URL, add it to the profile in --out",
    )


def _add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"inferlab {version('inferlab')}")


def _exit_status(action: Callable[[argparse.Namespace], int], arguments: argparse.Namespace) -> int:
    """The one place where an error becomes a message."""
    from inferlab.results.terminal import say

    # Fewer full collections: they took a tenth of a short run, going through modules as they were imported.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # as orderly as Ctrl-C
    try:
        return action(arguments)
    except BrokenPipeError:  # as in `inferlab plugins | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        say(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", stderr=True
        )
        return 1
    except (ConfigError, EngineError) as error:
        say(f"error: {error}", stderr=True)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        say("Interrupted", stderr=True)
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)


def _run(arguments: argparse.Namespace) -> int:
    from inferlab.sweep.run import run_sweep

    return run_sweep(arguments.overrides).exit_status


def _show_config(arguments: argparse.Namespace) -> int:
    from inferlab.config.listing import describe_points
    from inferlab.sweep.plan.fleets import as_planned

    print(describe_points(arguments.overrides, as_planned), end="")
    return 0


def _serve(arguments: argparse.Namespace) -> int:
    from inferlab.config.compose import Composer
    from inferlab.config.points import build_point
    from inferlab.config.registry import discover
    from inferlab.contracts.specs import EngineSpec, spec_of

    composer = Composer(discover(), arguments.overrides)
    if composer.axes:
        raise ConfigError(f"a server has one config: give {', '.join(composer.axes)} one value")
    point = build_point(composer.point([]).config, composer.registry)
    if point.engine_spec.serve is None:
        engines = composer.registry.of_kind("engine")
        served = (f"engine={name}" for name, cls in engines.items() if spec_of(cls, EngineSpec).serve)
        raise ConfigError(f"this engine cannot be served by inferlab: use {' or '.join(served)}")
    point.engine_spec.serve(point.requested_model)
    return 0


def _probe(arguments: argparse.Namespace) -> int:
    from inferlab.probe.command import ProbeCommand

    words = [*filter(None, [arguments.url]), *arguments.overrides]
    overrides = [word for word in words if re.match(r"[+~]*[\w.-]+=", word)]
    url, *others = [word for word in words if word not in overrides] or [None]
    if others:
        raise ConfigError("a profile is of one replica: give one address, and other settings as KEY=VALUE")
    options = (getattr(arguments, name) for name in ("out", "seconds", "max_tokens", "yes", "add"))
    return ProbeCommand(url, overrides, *options).run()


def _plugins(arguments: argparse.Namespace) -> int:
    from inferlab.config.listing import describe_plugins

    print(describe_plugins())
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    from inferlab.results.compare import compare
    from inferlab.results.compare_formats import FORMATS

    comparison = compare(arguments.a, arguments.b, arguments.metric, arguments.fail_if_worse)
    FORMATS[arguments.format](comparison)
    if (gate := comparison.gate) and gate.verdict == "undecided":
        raise ConfigError(gate.reasons[0])
    return int(gate is not None and gate.verdict == "failed")


def _report(arguments: argparse.Namespace) -> int:
    from inferlab.results.folder import read_sweep
    from inferlab.results.publish import Publisher
    from inferlab.results.terminal import print_sweep

    sweep = read_sweep(arguments.dir.resolve())
    try:
        print_sweep(sweep)
    finally:  # `inferlab report DIR | head` closes the pipe
        Publisher(None).finish(sweep)
    return 0


def _sync(arguments: argparse.Namespace) -> int:
    from inferlab.results.publish import sync

    return 0 if sync(arguments.dir.resolve(), arguments.uri, arguments.experiment) else 1
