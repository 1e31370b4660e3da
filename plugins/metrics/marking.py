"""Marks an answer against a reference, as a person would."""

import re
from dataclasses import dataclass
from functools import cached_property

from inferlab.plugins.metrics.final_answers import (
    FEW_WORDS,
    LONGEST_BOX,
    MEANING_OF_VERDICT,
    chosen_letter,
    final_number,
    marked_answers,
    verdict,
    with_digits,
)
from inferlab.plugins.metrics.formulas import have_one_meaning
from inferlab.plugins.metrics.terms import Number, Term, are_same, terms_of, untypeset

FINAL_PUNCTUATION = {*".!?,;:…।\uff0c"}
ARTICLES = ("the", "a", "an")
DENIALS = (["not"], ["non"], ["anti"], ["'", "t"])
PAIRS = {'"': '"', "'": "'", "«": "»", "「": "」", "„": '"'}
LABEL = re.compile(r"[(\[]?([A-Za-z])[)\].]?")
FORMULA = re.compile(
    r"\\[a-zA-Z]{2}|(?:[\d)}]|(?<![a-z])[a-ln-z])\^[\w{(]|\w ?\+ ?\w|\d[xyzn]\b"
)  # m^2 is a unit
ARITHMETIC = re.compile(r"[\d\s.+*/^{}-]+")
PROSE = re.compile(r"(?: [A-Za-z]{2,}){3}")
# As models write them where the server does not take them out.
TOOL_CALL = re.compile(
    r"<tool_call>.*?(?:</tool_call>|\Z)|(?:\[TOOL_CALLS\]|<\|python_tag\|>|<function=).*"
    r"|\A\w+\(\{.*\}\)\Z|\A\[\w+\(\w+=.*\)\]\Z"
    r'|\A\[?\{\s*"name":.*"(?:arguments|parameters)":.*',
    re.S,
)


@dataclass(frozen=True)
class Reference:
    text: str

    def equals(self, answer: str) -> bool:
        """Of a worked solution only the result can be the same, as no two are worded alike."""
        if self.is_worked:
            return self.is_final_in(answer)
        if self._letter:
            return _label(answer) == self._letter
        terms = self._terms_in(answer)
        return bool(terms) and len(terms) == len(self._terms) and all(map(are_same, terms, self._terms))

    def is_in(self, answer: str) -> bool:
        """As whole words and numbers, and not right after a "not". A choice must be the one that is made."""
        answer = self._without_calls(answer)
        if self._is_choice:
            return self._is_chosen(answer)
        terms, size = self._terms_in(answer), len(self._terms)
        return size > 0 and any(
            all(map(are_same, terms[start : start + size], self._terms)) and not _is_denied(terms, start)
            for start in range(len(terms) - size + 1)
        )

    def is_final_in(self, answer: str) -> bool:
        answer = self._without_calls(answer)
        if self._is_choice:
            return self._is_chosen(answer)
        marks = marked_answers(answer)
        marked = marks[0] if marks else answer
        if _is_formula(self._result):
            return _are_equivalent(self._result, marked) or (not marks and self.is_in(answer))
        if self._number is None:
            return self.is_in(marked)
        given = marked.rpartition("=")[2]
        if marks and _is_formula(given) and ("\\boxed" in answer or ARITHMETIC.fullmatch(given)):
            return _are_equivalent(self._result, marked)
        number = final_number(answer)
        if number is None or not are_same(number, self._number):
            return False
        # Where the reference has a unit, the answer may leave it out but not give another.
        has_unit = self.is_short and len(self._terms) > 1
        return not has_unit or self.is_in(answer) or self._terms_in(marked)[-1:] == [number]

    @cached_property
    def is_worked(self) -> bool:
        """Whether it is a solution that marks its result."""
        return bool(self._marked)

    @property
    def is_short(self) -> bool:
        return len(self._terms) <= FEW_WORDS

    @property
    def is_closed(self) -> bool:
        """Whether it is a number, a formula or a choice, which a model will wrap in words of its own."""
        return self._is_choice or (self.is_short and self._number is not None) or _is_formula(self._result)

    @cached_property
    def _marked(self) -> list[str]:
        return marked_answers(self.text)

    @cached_property
    def _result(self) -> str:
        return self._marked[0] if self._marked else self.text

    @cached_property
    def _terms(self) -> list[Term]:
        in_digits = _bare_terms(with_digits(self._result))
        is_numeral = len(in_digits) == 1 and isinstance(in_digits[0], Number)
        return in_digits if is_numeral else _bare_terms(self._result)

    @cached_property
    def _number(self) -> Number | None:
        """Its result if that is a number, perhaps with a unit. Of a whole sentence, the last."""
        first, *rest = self._terms or [""]
        if not self.is_short and any(isinstance(term, Number) for term in self._terms):
            return final_number(self.text) if len(self._result.split()) > FEW_WORDS else None
        return first if isinstance(first, Number) and all(isinstance(term, str) for term in rest) else None

    @cached_property
    def _letter(self) -> str | None:
        return _label(self._result)

    @cached_property
    def _verdict(self) -> bool | None:
        return MEANING_OF_VERDICT.get(str(self._terms[0])) if len(self._terms) == 1 else None

    @property
    def _is_choice(self) -> bool:
        return self._letter is not None or self._verdict is not None

    def _is_chosen(self, answer: str) -> bool:
        return chosen_letter(answer) == self._letter if self._letter else verdict(answer) == self._verdict

    def _terms_in(self, answer: str) -> list[Term]:
        is_numeral = bool(self._terms) and isinstance(self._terms[0], Number)
        return _bare_terms(with_digits(answer) if is_numeral else answer)

    def _without_calls(self, answer: str) -> str:
        return answer if TOOL_CALL.search(self.text) else TOOL_CALL.sub("", answer)


def _bare_terms(text: str) -> list[Term]:
    """Without final punctuation, quotes around it all, or an English article before it."""
    terms = terms_of(text)
    while len(terms) > 1:
        if terms[-1] in FINAL_PUNCTUATION:
            terms.pop()
        elif len(terms) > 2 and PAIRS.get(str(terms[0])) == terms[-1]:
            terms = terms[1:-1]
        elif terms[0] in ARTICLES and str(terms[1]).isalpha():
            del terms[0]
        else:
            break
    return terms


def _label(text: str) -> str | None:
    label = LABEL.fullmatch(untypeset(text).strip().rstrip("."))
    return label[1].casefold() if label else None


def _is_denied(terms: list[Term], place: int) -> bool:
    before = [term for term in terms[max(0, place - 3) : place] if term not in ARTICLES]
    return any(before[-len(denial) :] == denial for denial in DENIALS)


def _is_formula(text: str) -> bool:
    return bool(FORMULA.search(plain := untypeset(text))) and not PROSE.search(plain)


def _are_equivalent(formula: str, other: str) -> bool:
    if _bare_terms(other) == _bare_terms(formula):
        return True
    is_short = max(len(formula), len(other)) <= LONGEST_BOX
    return is_short and have_one_meaning(untypeset(formula), untypeset(other))
