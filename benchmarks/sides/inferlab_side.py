"""Our side of peers.py. It uses only what earlier releases have too."""

import sys
from functools import partial
from typing import Any

from turns import Work, take_turns

from inferlab.engine import LLM, EngineOptions

OPTIONS = {"float32": {"dtype": "float32"}, "int8": {"quantization": "int8", "cache_dtype": "float16"}}


def answer(llm: LLM, work: Work) -> list[Any]:
    if work.is_translation:
        fields = {"beam_width": work.width, "max_tokens": work.max_tokens, "early_stopping": True}
        return [output.text for batch in work.batches() for output in llm.generate(batch, **fields)]
    search = {"use_beam_search": True, "n": work.width} if work.width > 1 else {"temperature": 0}
    outputs = llm.generate(work.prompts, max_tokens=work.max_tokens, ignore_eos=True, **search)
    return [output.token_ids for output in outputs[:: work.width]]


def main(model: str, precision: str) -> None:
    with LLM(model, EngineOptions(device="cpu", **OPTIONS[precision])) as llm:

        def prepare(work: Work) -> partial[list[Any]]:
            llm.reset_prefix_cache()
            return partial(answer, llm, work)

        take_turns("inferlab", prepare)


if __name__ == "__main__":
    main(*sys.argv[1:])
