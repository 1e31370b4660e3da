"""How a multilingual translator is told its languages: by tokens, which each family puts elsewhere."""

import difflib
import re
from typing import Any

from inferlab.engine.errors import RequestError
from inferlab.engine.requests.tokenizer import Tokenizer

# NLLB's eng_Latn, mBART's en_XX and M2M100's __en__, which are special tokens.
SPECIAL_CODE = re.compile(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})|__([a-z]{2,3})__")
MARIAN_CODE = re.compile(r">>(\w+)<<")
CODES_SHOWN = 12


class Languages:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        special = ((SPECIAL_CODE.fullmatch(name), token_id) for name, token_id in tokenizer.special.items())
        self._ids = {match[1] or match[2]: token_id for match, token_id in special if match}
        self._of_marian: dict[str, int] = {}
        if tokenizer.kind == "Marian":
            every = ((MARIAN_CODE.fullmatch(name), token_id) for name, token_id in tokenizer.vocab().items())
            self._of_marian = {match[1]: token_id for match, token_id in every if match}

    def frame(self, src_lang: str | None, tgt_lang: str | None) -> tuple[list[int], list[int]]:
        """The tokens before a source and after it. With no `src_lang`, its language is the tokenizer's."""
        opening, closing = self._tokenizer.opening, self._tokenizer.closing
        if src_lang is not None:
            own, codes = _id_of(src_lang, self._ids, "src_lang"), set(self._ids.values())
            opening, closing = ([own if one in codes else one for one in ids] for ids in (opening, closing))
        if tgt_lang is not None and self._of_marian:
            opening = [*opening, _id_of(tgt_lang, self._of_marian, "tgt_lang")]
        return opening, closing

    def check_opening(self, text: str) -> None:
        """A Marian's source may begin with its target language."""
        if self._of_marian and (match := MARIAN_CODE.match(text)):
            _id_of(match[1][:64], self._of_marian, "prompt")

    def field_in_source(self, src_lang: str | None, tgt_lang: str | None) -> str | None:
        """The field, if any, that `frame` follows."""
        return "src_lang" if src_lang else "tgt_lang" if tgt_lang and self._of_marian else None

    def first_tokens(self, tgt_lang: str | None, start_id: int, forced_id: int | None) -> dict[str, Any]:
        """The fields that make the answer begin with its language."""
        if self._of_marian:
            return {}
        if tgt_lang is None:
            if not self._ids or forced_id is not None or start_id in self._ids.values():
                return {}
            if (tgt_lang := self._tokenizer.tgt_lang) is None:
                raise RequestError(f"this model needs tgt_lang. {_choices(self._ids)}", "tgt_lang")
        # The first mBART starts from the language, where later models start from EOS and are forced to it.
        field = "decoder_start_token_id" if self._tokenizer.kind == "MBart" else "forced_bos_token_id"
        return {field: _id_of(tgt_lang, self._ids, "tgt_lang")}


def _id_of(code: str, ids: dict[str, int], field: str) -> int:
    if not ids:
        raise RequestError(
            f"this model takes no {field}, so leave it out. A T5 reads its languages from the prompt, as in "
            "'translate English to German: ...'.",
            field,
        )
    if code not in ids:
        raise RequestError(
            f"{field}: {code!r} is none of this model's languages. {_choices(ids, code)}", field
        )
    return ids[code]


def _choices(ids: dict[str, int], meant: str = "") -> str:
    """The codes that look most like what was meant come first."""
    codes = sorted(ids)
    alike = [code for code in codes if meant and code.lower().startswith(meant[:2].lower())]
    shown = list(dict.fromkeys([*alike, *difflib.get_close_matches(meant, codes), *codes]))[:CODES_SHOWN]
    more = f" and {len(codes) - len(shown)} more" if len(codes) > len(shown) else ""
    return f"Send one of {', '.join(shown)}{more}."
