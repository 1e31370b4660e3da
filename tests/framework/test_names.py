"""The framework knows contracts, and no metric, dataset or engine by name."""

import ast
import re

import pytest

from inferlab import plugins
from support.sweeps import ROOT

REGISTERED = {
    "dataset": plugins.inferlab_datasets(),
    "engine": plugins.inferlab_engines(),
    "metric": plugins.inferlab_metrics(),
}
CHOICES = {
    kind: {*offered, *(preset.stem for preset in (ROOT / "conf" / kind).glob("*.yaml"))}
    for kind, offered in REGISTERED.items()
}
# Parts of the names of the built-in metrics' numbers, none of which is an ordinary word.
GIVEN = (
    r"e2el|ttf[to]|tpot|\bitl\b|itl_ms|wait_ms|_throughput|goodput|\berror_share|window_requests|turns_not_sent"
    r"|exact_match|final_answer|chrf|\bmrr\b|recall_at|ndcg|usd_per|hit_share"
)
HOMONYMS = {
    ("planning.py", "sessions"),  # the unit of a load
    ("compare.py", "prompts"),  # a field of its JSON
    ("scores.py", "quality"),  # a field of requests.jsonl
    ("tokenizer.py", "transformers"),  # the library
}


def named_in(source):
    """Strings that are a plugin's name, choose or configure one, or name a number that one gives."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = (
        node.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    )
    chosen = "|".join(rf"\b{kind}[=.]\[?({'|'.join(names)})\b" for kind, names in CHOICES.items())
    names = set().union(*CHOICES.values())
    return [text for text in strings if text in names or re.search(f"{chosen}|{GIVEN}", text)]


@pytest.mark.parametrize(
    "source",
    ['"quality" in metrics or 1', 'say(f"Use engine=vllm for {x}")', 'get("mean_e2el_ms")', 'x["random"]'],
)
def test_the_search_finds_each_way_to_name_one(source):
    assert len(named_in(source)) == 1


def test_no_module_of_the_framework_names_one():
    modules = list((ROOT / "framework").rglob("*.py"))
    assert len(modules) > 50
    assert {(path.name, name) for path in modules for name in named_in(path.read_text())} == HOMONYMS
