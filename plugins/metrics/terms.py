"""Splits a text into the words, numbers and signs that a reader sees in it, whatever their typesetting."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

# These scripts have no spaces between words, so each character is a term: Thai to Khmer, kana and Han.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
HANGUL = "\uac00-\ud7af"  # a Korean word carries its particles, and so is split in the same way
MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0df3"  # \w lacks vowel signs
LETTER = rf"(?:[^\W_{UNSPACED}{HANGUL}]|[{MARKS}])"
CURRENCIES = "$€£¥₹₩"
SIGN_OF_WORD = {"percent": "%", "dollar": "$", "euro": "€"}
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "亿": 10**8}
# Digits that are no quantity: 1.2.3, 9:30, 1/2/26, 007 or 10².
CODE = r"\d{1,9}(?:(?:[.:]\d+){2,}|:\d\d|[/-]\d+[/-]\d+|[²³\u2074-\u2079]+)|0\d+(?![.\d])"
MINUS = rf"(?<![^\W{UNSPACED}])(?<![)\]%-])-|\bnegative\ "  # and not the one in 20-18
INTEGER = r"\d{1,3}(?:,\d\d){0,9}(?:,\d{3}){1,30}|\d{1,99}"  # India groups by two
DECIMAL = rf"(?:(?:{INTEGER})(?:\.\d{{1,99}})?|(?<![\w.])\.\d{{1,99}})(?:e[+-]?\d\d?\b)?(?!\d)"
RATIO = r"(?:(?P<whole>\d{1,9})\ (?=\d/\d))?(?P<ratio>\d{1,99}/[1-9]\d{0,98})(?![.,]?\d)"
TERM = re.compile(
    rf"""
    {CODE}
    | (?P<minus>{MINUS})? (?:(?P<currency>[{CURRENCIES}]) (?:(?P<late_minus>-)|\ )?)?
      (?:{RATIO}|(?P<decimal>{DECIMAL}))
      (?:\ ?(?P<scale>{"|".join(SCALES)})(?![a-z]))?
      (?:\ ?(?:(?P<sign>[%{CURRENCIES}])(?!\d)|(?P<word>{"|".join(SIGN_OF_WORD)})s?\b))?
    | {LETTER}+(?:\+\++|\#)?
    | \S
    """,
    re.VERBOSE,
)
# Full-width letters and signs but the comma, which never parts thousands; then quotes, minus and dashes.
PLAIN_CHARS = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if code != 0xFF0C}
PLAIN_CHARS |= str.maketrans("\u2018\u2019\u201c\u201d\u2212\u2013\u2011\u00a0\u3002", "''\"\"--- .")
TYPESETTING = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3}\b)": "",  # between thousands
        r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}": r"\1/\2",
        r"\\[dt]?frac\{(\d+)\}\{(\d+)\}": r" \1/\2",
        r"\^\{?\\circ\}?": "°",
        r"\\(?:text|textbf|mathrm|mathbf|mbox|boxed)\s*\{([^{}]*)\}": r" \1",
        r"(?<![\\\w])\$\$?([^$\s](?:[^$\n]*[^$\s\\])?)\$\$?(?!\d)": r"\1",
        r"\\[()\[\]!]|\\left|\\right|\*\*|__|`|<<[^<>]*=[^<>]*>>": "",  # the last is GSM8K's calculator
        r"(?<![\w*])([*_])(\S(?:[^*_\n]*\S)?)\1(?![\w*])": r"\2",
        r"\\([$%])": r"\1",
        r"\\[ ,;]": " ",
    }.items()
]
# A bare K may be kelvins, and a bare M or B anything.
SHORTHAND = [
    (re.compile(pattern), plain)
    for pattern, plain in {
        rf"(?:(?<=\d)k|([{CURRENCIES}][\d.,]{{1,20}})K)\b(?! ?[+^=])": r"\1 thousand",
        rf"([{CURRENCIES}][\d.,]{{1,20}})[Mm]\b": r"\1 million",
        rf"([{CURRENCIES}][\d.,]{{1,20}})(?:B|bn)\b": r"\1 billion",
        r"(?<=\d) ?(?:[x*\u00d7]|\\times|\\cdot) ?10\^(?:\{(-?\d\d?)\}|(-?\d\d?)\b)": r"e\1\2",
    }.items()
]
JOINT = re.compile(r"(?<=[a-z]{2})[-_](?=[a-z]{2})")
VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")


@dataclass(frozen=True)
class Number:
    value: Fraction
    unit: str = ""  # a currency's sign, or %


Term = str | Number


def terms_of(text: str) -> list[Term]:
    text = untypeset(text)
    for pattern, plain in SHORTHAND:
        text = pattern.sub(plain, text)
    return [_term(match) for match in TERM.finditer(JOINT.sub(" ", text.casefold()))]


def untypeset(text: str) -> str:
    """Without Markdown's emphasis, and without the LaTeX that a plain number may be dressed in."""
    text = unicodedata.normalize("NFC", text).translate(PLAIN_CHARS)
    text = VULGAR_FRACTION.sub(lambda half: " " + unicodedata.normalize("NFKC", half[0]), text)
    for pattern, plain in TYPESETTING:
        text = pattern.sub(plain, text)
    return text.replace("\u2044", "/")


def are_same(one: Term, other: Term) -> bool:
    """A number may lack its unit. 50% is 50 as well as 0.5."""
    if isinstance(one, str) or isinstance(other, str) or (one.unit and other.unit):
        return one == other
    bare, given = (other, one) if one.unit else (one, other)
    return bare.value == given.value or (given.unit == "%" and 100 * bare.value == given.value)


def _term(match: re.Match[str]) -> Term:
    if not (digits := match["ratio"] or match["decimal"]):
        return match[0]
    value = (int(match["whole"] or 0) + Fraction(digits.replace(",", ""))) * SCALES.get(match["scale"], 1)
    unit = match["currency"] or match["sign"] or SIGN_OF_WORD.get(match["word"], "")
    return Number(-value if match["minus"] or match["late_minus"] else value, unit)
