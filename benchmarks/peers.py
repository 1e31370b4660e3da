"""The built-in engine beside CTranslate2, llama.cpp, OpenVINO GenAI, its own float32 and the roofline.

python benchmarks/peers.py FOLDER --translate ENGLISH.txt GERMAN.txt

The two files have a sentence on each line, such as NTREX's. The peers are installed into FOLDER. All engines
are called in process, and take turns on the same prompts. A peer first tries its settings, and keeps the
fastest. Each row of the table gives median seconds, and the median and range of the peer's time over ours.
"""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median

import sacrebleu
import yaml
from opponents import OURS, PEERS, Peer, Settings, Side, Turn, roofline, started
from sides.turns import Work

from inferlab.contracts.specs import SMALL_MODEL

LARGE_MODEL, TRANSLATOR = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "google-t5/t5-small"
PRECISIONS = ("float32", "int8")
KEYS = ("dataset.num_prompts", "dataset.input_len", "dataset.output_len", "request.beam_width")
SHORT_CASES = {"stream_1": [1, 8, 64, 1], "stream_16": [16, 8, 32, 1], "prompt_512": [1, 512, 1, 1]}
TRANSLATIONS = {"translate_4": (4, True), "translate_4_singly": (4, False), "translate_16": (16, True)}
TASK, SENTENCES, TRANSLATED_TOKENS = "translate English to German: ", 200, 128
TRIAL_BEAMS, TRIAL_SINGLES = 800, 10  # of the sentences, so many are enough to choose settings by
ORDINARY_IDS = range(100, 30_000)
SETTLE_S = 0.3  # in which the threads of the engine before stop spinning


@dataclass(frozen=True)
class Comparison:
    model: str
    precision: str
    case: str
    peers: tuple[str, ...]


def plan(model: str) -> Iterator[Comparison]:
    for precision, case in itertools.product(PRECISIONS, TRANSLATIONS):
        yield Comparison(TRANSLATOR, precision, case, ("ctranslate2",))
    for case in experiment_cases():
        yield Comparison(model, "float32", case, ("openvino",))
        yield Comparison(model, "int8", case, ("openvino", "float32" if "width" in case else "llamacpp"))
    yield Comparison(model, "float32", "stream_1", ("roofline",))
    yield Comparison(model, "int8", "stream_1", ("roofline", "llamacpp"))
    yield Comparison(LARGE_MODEL, "float32", "stream_1", ("roofline",))
    yield Comparison(LARGE_MODEL, "int8", "stream_1", ("roofline", "llamacpp"))
    yield Comparison(LARGE_MODEL, "int8", "stream_16", ("llamacpp",))
    yield Comparison(LARGE_MODEL, "int8", "prompt_512", ("llamacpp", "float32"))


def experiment_cases() -> dict[str, list[int]]:
    """The values of KEYS in each case of the experiment `peers`."""
    experiment = yaml.safe_load((files("inferlab.experiments") / "peers.yaml").read_text())
    shared = {f"dataset.{key}": value for key, value in experiment["dataset"].items()}
    return {name: [(shared | own).get(key, 1) for key in KEYS] for name, own in experiment["cases"].items()}


class Bench:
    """The engines of one model. Each is started when it is first needed."""

    def __init__(self, arguments: argparse.Namespace, model: str, stack: ExitStack) -> None:
        self._folder, self._rounds = arguments.folder, arguments.rounds
        self._model, self._stack = model, stack
        self._english, self._german = arguments.translate
        self._peers = {"inferlab": OURS, **PEERS}
        self._peers |= {commit: Peer(OURS.script, commit=commit) for commit in arguments.commit}
        self._sides: dict[tuple[str, str], Side] = {}

    def compare(self, comparison: Comparison) -> None:
        names, case = ["inferlab", *comparison.peers], comparison.case
        sides = {name: self._side(name, comparison.precision) for name in names}
        settings = {name: self._best_settings(name, side, self._work(case)) for name, side in sides.items()}
        turns: dict[str, list[Turn]] = {name: [] for name in names}
        for _ in range(self._rounds):
            work = self._work(case)
            for name in names:
                time.sleep(SETTLE_S)
                turns[name].append(sides[name](replace(work, settings=settings[name])))
            names.reverse()
        for name in comparison.peers:
            self._show(comparison, name, settings[name], turns["inferlab"], turns[name])

    def _side(self, name: str, precision: str) -> Side:
        if name == "roofline":
            return partial(roofline, self._model, precision)
        if (name, precision) not in self._sides:
            side = started(self._peers[name], self._folder / name, self._model, precision)
            self._sides[name, precision] = self._stack.enter_context(side)
        return self._sides[name, precision]

    def _work(self, case: str) -> Work:
        if case in TRANSLATIONS:
            return Work([TASK + line for line in self._english], TRANSLATED_TOKENS, *TRANSLATIONS[case])
        count, input_len, output_len, width = (experiment_cases() | SHORT_CASES)[case]
        return Work(
            [random.choices(ORDINARY_IDS, k=input_len) for _ in range(count)], output_len, width, True
        )

    def _best_settings(self, name: str, side: Side, work: Work) -> Settings:
        if name == "roofline":
            return {}
        offered = self._peers[name].settings_for(work)
        side(replace(work, prompts=[work.prompts[0][:64]], max_tokens=4, settings=offered[0]))  # warms it up
        if len(offered) == 1:
            return offered[0]
        if work.is_translation:
            count = TRIAL_BEAMS // work.width if work.together else TRIAL_SINGLES
            work = replace(work, prompts=work.prompts[:: max(len(work.prompts) // count, 1)])
        times = [side(replace(work, settings=settings)).seconds for settings in offered]
        print(
            name,
            *(f"{one}: {seconds:.2f} s" for one, seconds in zip(offered, times, strict=True)),
            file=sys.stderr,
        )
        return offered[times.index(min(times))]

    def _show(
        self, case: Comparison, name: str, settings: Settings, ours: list[Turn], theirs: list[Turn]
    ) -> None:
        ratios = [other.seconds / own.seconds for own, other in zip(ours, theirs, strict=True)]
        both = ours[-1], theirs[-1]
        cells = [case.model.rpartition("/")[2], case.precision, case.case]
        cells.append(f"inferlab, {name}" if theirs[-1].version == "inferlab" else theirs[-1].version)
        cells += [f"{median(turn.seconds for turn in turns):.3g}" for turns in (ours, theirs)]
        cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        cells.append(" / ".join(str(turn.peak_mb) for turn in both))
        scored = both if case.case in TRANSLATIONS else ()
        cells.append(
            " / ".join(f"{sacrebleu.corpus_chrf(turn.answers, [self._german]).score:.2f}" for turn in scored)
        )
        cells.append(" ".join(f"{key}={value}" for key, value in settings.items()))
        print("|", " | ".join(cells), "|", flush=True)


def sentences(path: str) -> list[str]:
    try:
        return Path(path).read_text(encoding="utf-8-sig").splitlines()[:SENTENCES]
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def chosen(arguments: argparse.Namespace) -> Iterator[Comparison]:
    for one in plan(arguments.model or SMALL_MODEL):
        peers = [peer for peer in one.peers if peer in (arguments.peer or one.peers)]
        if arguments.commit:
            peers = [*(peers if arguments.peer else ()), *arguments.commit]
        if (
            peers
            and one.model == (arguments.model or one.model)
            and one.precision in (arguments.precision or PRECISIONS)
            and one.case in (arguments.case or [one.case])
            and (one.case in TRANSLATIONS) == (one.model == TRANSLATOR)
            and (all(arguments.translate) or one.case not in TRANSLATIONS)
        ):
            yield replace(one, peers=tuple(peers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--translate", nargs=2, type=sentences, default=[[], []], metavar=("ENGLISH", "GERMAN")
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", help="run only this model")
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    parser.add_argument("--case", action="append", choices=[*TRANSLATIONS, *experiment_cases(), *SHORT_CASES])
    parser.add_argument("--peer", action="append", choices=[*PEERS, "roofline"])
    parser.add_argument("--commit", action="append", default=[], help="take an earlier inferlab as the peer")
    arguments = parser.parse_args()
    if len(set(map(len, arguments.translate))) > 1:
        parser.error("the two files of --translate must have as many lines as each other")
    if not (comparisons := list(dict.fromkeys(chosen(arguments)))):
        parser.error("no comparison has all that was asked for. The translations need --translate")
    arguments.folder = arguments.folder.absolute()
    arguments.folder.mkdir(parents=True, exist_ok=True)

    print("| model | precision | case | peer | our s | its s | ratio | peak MB | chrF | its settings |")
    for model, of_model in itertools.groupby(comparisons, lambda one: one.model):
        with ExitStack() as stack:
            bench = Bench(arguments, model, stack)
            for comparison in of_model:
                bench.compare(comparison)


if __name__ == "__main__":
    main()
