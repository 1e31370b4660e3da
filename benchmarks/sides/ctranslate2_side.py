"""CTranslate2's side of peers.py. It sorts the sources by length, and translates them in batches."""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import ctranslate2
from transformers import AutoTokenizer
from turns import Work, take_turns


def converted(model: str) -> str:
    folder = Path(sys.prefix, "models", model.replace("/", "--"))
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder), force=True)
    return str(folder)


def main(model: str, precision: str) -> None:
    folder, tokenizer = converted(model), AutoTokenizer.from_pretrained(model)

    @cache
    def translator_with(workers: int, threads: int) -> ctranslate2.Translator:
        translator = ctranslate2.Translator(
            folder, compute_type=precision, inter_threads=workers, intra_threads=threads
        )
        translator.translate_batch([[tokenizer.eos_token]] * workers, max_batch_size=1, max_decoding_length=4)
        return translator

    def prepare(work: Work) -> Callable[[], list[str]]:
        translator = translator_with(work.settings["inter_threads"], work.settings["intra_threads"])
        options = {"beam_size": work.width, "max_decoding_length": work.max_tokens}

        def translate(texts: list[str]) -> list[str]:
            sources = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
            results = translator.translate_batch(sources, max_batch_size=work.settings["batch"], **options)
            best = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
            return tokenizer.batch_decode(best, skip_special_tokens=True)

        return lambda: [text for batch in work.batches() for text in translate(batch)]

    take_turns(f"CTranslate2 {ctranslate2.__version__}", prepare)


if __name__ == "__main__":
    main(*sys.argv[1:])
