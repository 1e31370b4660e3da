"""Finds what a text gives as its final answer: the part that it marks, and the number or choice in that."""

import re
from collections.abc import Iterator
from itertools import pairwise

from inferlab.plugins.metrics.terms import LETTER, Number, are_same, terms_of, untypeset

FEW_WORDS = 4
LONGEST_BOX, MOST_MARKS = 300, 8  # a model in a loop may write thousands of marks, and close none
# With more after it than a number and its unit, #### is a heading, unless nothing follows its line.
HASHES = re.compile(r"####[ \t]*(\S.*(?=\s*\Z)|\W{0,3}\d\S*(?:(?<![.:]) \S+)?(?=[ \t]*$))", re.M)
BOXED = re.compile(r"\\(?:boxed|fbox)\s*\{")
TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.I | re.S)
PHRASE = re.compile(
    r"(?:\banswer(?: to [^.\n]{1,40}?)?(?: (?:is|would be|should be)\b ?:?|\"? ?[:=]|(?<=final answer)\n)"
    r"|答案(?:[是为]:?|:))\s*+(?=(.{1,300}))",
    re.I,
)
DENIED = re.compile(r"\b(?:wrong|incorrect|not (?:sure|know) (?:if|whether) the) $", re.I)
CLAUSE_END = re.compile(
    r"(?<!\b[A-Z][a-z])(?<!\.[A-Z])[.!?](?: |$)|;|,? (?:because|since|but|which)\b|, (?:as|not)\b"
    r'|(?<="),(?= ?")|, (?=\d+ (?!and)[a-z]{3})'  # JSON's next field, or "18, 2 more than before"
)
# With more than a few words after it, this opens a solution and marks no result.
OPENING_LABEL = re.compile(rf"\A\s*answer:\s*(?=(?:\S*[^\s.] ){{{FEW_WORDS}}})", re.I)
NEXT_QUESTION = re.compile(r"\n[ \t]*(?:Q|Question):")  # a base model goes on to make up another
BETWEEN_RIVALS = (["or"], [","], ["-"], ["to"])

LONE = rf"(?<!{LETTER})(?<![°'/-])(?<!\w\.)(?<!not )(?<!not \()(?<!n't )"
ENDS = rf"(?!{LETTER}|['+#/-]|\.\w)"
# "A" and "I" are words, unless what follows shows them to be labels.
IS_A_WORD = r"(?:A (?!(?:is|and|or|because|seems|as)\b)\w|I (?!(?:is|and|or)\b)[a-z])"
LABEL = rf"{LONE}(?!{IS_A_WORD})([A-Z]|(?<!\w\()[a-z](?=\))){ENDS}"
WAYS_TO_CHOOSE = [
    re.compile(r"\A[\s(\[\"']*([A-Za-z])[\s)\].\"'}]*\Z"),
    re.compile(rf"{LABEL}\)? is (?:the )?(?:correct|right|best)\b"),
    re.compile(rf"^[^\w\n]{{0,8}}{LABEL}(?=[).:\]]|[ \t]*$)", re.M),
    re.compile(
        rf"(?<!not )(?i:option|choice|choose|pick|select) \(?([A-Za-z]){ENDS}(?<!choose a)(?<!pick a)"
    ),
    re.compile(rf"{LABEL}(?!\)? is (?:wrong|incorrect|not)\b)"),
]
# "No" is a verdict where it governs no noun, as it does in "no idea".
VERDICT = re.compile(
    r"(?P<negation>\bnot |n't )?\b(?P<word>yes|true|false|(?<![\w-])no(?![\w-])"
    r"(?! (?!(?:i|it|he|she|we|you|they|that|this|there|the|because|since|as|but|and|or|not)\b)\w))\b",
    re.I,
)
MEANING_OF_VERDICT = {"yes": True, "true": True, "no": False, "false": False}


def marked_answers(text: str) -> list[str]:
    """The strongest kind of mark comes first, and of one kind the last."""
    for part in NEXT_QUESTION.split(text):
        plain = OPENING_LABEL.sub("", untypeset(part))
        phrases = (
            m[1]
            for m in PHRASE.finditer(plain)
            if not DENIED.search(plain, max(0, m.start() - 30), m.start())
        )
        clauses = [CLAUSE_END.split(phrase)[0] for phrase in phrases]
        kinds = HASHES.findall(part), list(_boxed(part)), TAGGED.findall(part), clauses
        if marked := [
            each.strip() for kind in kinds for each in kind[: -MOST_MARKS - 1 : -1] if each.strip()
        ]:
            return marked
    return []


def final_number(text: str) -> Number | None:
    """The first that is marked, or else the last. None if it is denied, or one of several."""
    for marked in marked_answers(text):
        terms = terms_of(with_digits(marked.rpartition("=")[2]))
        if numbers := [(place, term) for place, term in enumerate(terms) if isinstance(term, Number)]:
            first, number = numbers[0]
            rivals = (each for (a, _), (b, each) in pairwise(numbers) if terms[a + 1 : b] in BETWEEN_RIVALS)
            is_clear = "not" not in terms[:first] and all(are_same(number, rival) for rival in rivals)
            return number if is_clear else None
    text = with_digits(text)
    line = next((line for line in reversed(text.splitlines()) if _numbers(line)), "")
    bold = [number for part in line.split("**")[1:-1:2] for number in _numbers(part)]
    return next(reversed(bold or _numbers(line)), None)


def chosen_letter(text: str) -> str | None:
    """The label of the one option that it chooses, in lower case."""
    for part in (*marked_answers(text), OPENING_LABEL.sub("", untypeset(text))):
        found = [{letter.casefold() for letter in way.findall(untypeset(part))} for way in WAYS_TO_CHOOSE]
        if any(found):
            return next((letters.pop() for letters in found if len(letters) == 1), None)
    return None


def verdict(text: str) -> bool | None:
    """Yes or true, or no or false: the one that it opens with, or else its only one."""
    for part in (*marked_answers(text), text):
        part = untypeset(part).lstrip(" \n\"'(")
        if found := list(VERDICT.finditer(part)):
            opens = found[0].start() == 0 and not re.match(r" or |/| and ", part[found[0].end() :], re.I)
            meant = found[:1] if opens else found
            said = {MEANING_OF_VERDICT[each["word"].casefold()] != bool(each["negation"]) for each in meant}
            return said.pop() if len(said) == 1 else None
    return None


def with_digits(text: str) -> str:
    """With English numerals in digits, if it has none. "One" is too often a pronoun, unless it is all."""
    if re.search(r"\d", text):
        return text
    from text_to_num import alpha2digit

    is_alone = len(text.split()) == 1
    return str(alpha2digit(text, "en", threshold=0 if is_alone else 2))


def _numbers(text: str) -> list[Number]:
    return [term for term in terms_of(text) if isinstance(term, Number)]


def _boxed(text: str) -> Iterator[str]:
    for box in BOXED.finditer(text):
        depth = 1
        for place in range(box.end(), min(len(text), box.end() + LONGEST_BOX)):
            depth += {"{": 1, "}": -1}.get(text[place], 0)
            if not depth:
                yield text[box.end() : place]
                break
