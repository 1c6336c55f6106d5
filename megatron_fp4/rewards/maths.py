"""The `math` reward: is the response's final answer mathematically equal to the gold one?"""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from megatron_fp4.rewards.exact import gold_answers
from megatron_fp4.rewards.final_answer import NEGATION, PLAIN_NUMERALS, final_answer, unwrap
from megatron_fp4.rewards.grade import MARKED_PART

# math-verify's time limit is off, and this silences its warning about that. Its limit cannot
# interrupt a long integer operation, and reports a timeout as a wrong answer. The grader's applies.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# A model that repeats itself to the length limit is wrong, and not worth seconds of parsing.
_LONGEST_ANSWER = 300

# Decimals must agree to this many places, and small ones to this many significant digits.
_DECIMAL_PLACES = 6
_SIGNIFICANT_DIGITS = 4
_LOWEST_EXPONENT = -2_000
# math-verify's default precision for the difference of two expressions.
_DIGITS_OF_A_DIFFERENCE = 15

# LaTeX goes through a grammar. The extractor for plain expressions would hand text to `eval`.
_LATEX_ONLY = [LatexExtractionConfig(boxed_match_priority=0)]

# LaTeX's markup around words, with the quotes and full stops that they may have.
_TEXT_MARKUP = re.compile(
    r"\\(?:text[a-z]{0,2}|math(?:rm|bf|it|sf|tt)|mbox)\b|\\[ ,;]|\*\*|[{}~\"“”.]"
)
_LETTER = r"[^\W\d_]"
# A name or a phrase, perhaps in brackets. It has two letters in a row, unlike "x" or "a-b".
_PHRASE = re.compile(rf"\(?((?=.*{_LETTER}{{2}}){_LETTER}(?:[ '’-]?{_LETTER})*)\)?")
# What a sentence has before its answer: "the capital is" or "x =".
_SUBJECT = re.compile(r"^.*(?:\b(?:is|are)\b|=)")

# The grammar drops a word after a number as its unit, which would make "3 million" equal to 3.
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3}
_SCALES |= {"million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = re.compile(
    rf"(?:\\[ ,;]|[ ~-])*(\\[a-z]+\{{ ?)?(?<![a-z])({'|'.join(_SCALES)})s?\b( ?\}})?", re.IGNORECASE
)

# Spellings that the grammar misreads: it takes "1 000" and "3 5" for sums, and 1e-3 for e - 3.
_RESPELLINGS = [
    (re.compile(r"^\\boxed "), ""),
    (re.compile(r"^(-?\d+) (\d+)/(\d+)$"), r"\1\\frac{\2}{\3}"),
    (re.compile(r"(?<=\d)(?: |\\,)(?=\d{3}\b)"), ""),
    (re.compile(r"^(-?[\d.]+) (?=[\d. ]+$)"), r"\1, "),
    (re.compile(r"(^|= ?)(-?[\d.]+)[eE]\+?(-?)0*(\d+)(?=$|[ \\,]*\\text)"), r"\1\2 x 10^\3\4"),
    (re.compile(r"(?<=\d) ?[x×] ?(?=10\^)"), r" \\times "),
    (re.compile(r"(?<=\d)\^(-?\d+)"), r"^{\1}"),
]


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: dict[str, Any] | None = None,
    prompt: str = "",
    finish_reason: str = "stop",
) -> bool:
    """Return whether the response's final answer equals the gold one, or one of a list of them.

    Pass `prompt` where a chat template may open a think block, and `finish_reason` so that half a
    sentence is not taken for an answer.
    """
    return grade(solution_str, ground_truth, prompt, finish_reason)["score"]


def grade(solution_str: str, ground_truth: Any, prompt: str, finish_reason: str) -> dict[str, bool]:
    """Return `compute_score`'s result, with a part that says whether an answer was found at all."""
    answer = final_answer(solution_str, prompt, is_cut=finish_reason == "length")
    return {"score": _is_right(answer, ground_truth), MARKED_PART: bool(answer)}


def _is_right(answer: str | None, ground_truth: Any) -> bool:
    golds = [_gold_value(gold) for gold in gold_answers(ground_truth)]
    if not answer or len(answer) > max(_LONGEST_ANSWER, *(2 * len(gold) for gold in golds)):
        return False
    return any(_matches(gold, unwrap(answer)) for gold in golds)


def _gold_value(gold: str) -> str:
    """A gold answer is LaTeX, with or without delimiters, or a solution that boxes its result."""
    return (final_answer(gold) if "\\boxed" in gold else None) or unwrap(gold)


def _matches(gold: str, answer: str) -> bool:
    gold_words, words = _words(gold), _words(answer)
    # math-verify reads a word as a product of variables, so that "on" would equal "no". Only x, y
    # and z spell no word.
    if gold_words and words and not set(gold + answer) <= set("xyz"):
        return gold_words == words
    if NEGATION.search(answer) and not NEGATION.search(gold):
        return False  # math-verify would drop the words of \boxed{5 \text{ is wrong}} as a unit.
    return _are_equal(_parse(gold), _parse(answer))


def _words(latex: str) -> set[str]:
    """Return the phrases that an answer lists, in lower case, or nothing if it holds any maths."""
    text = _SUBJECT.sub("", " ".join(_TEXT_MARKUP.sub(" ", latex).split()))
    items = re.split(r",? and |,", text) if "(" not in text else [text]
    phrases = [
        _PHRASE.fullmatch(item.strip().replace("( ", "(").replace(" )", ")")) for item in items
    ]
    return {p[1].replace(" ", "").casefold() for p in phrases if p} if all(phrases) else set()


def _are_equal(gold: list[Any], answer: list[Any]) -> bool:
    """Compare with enough decimal places that small numbers do not all round to zero."""
    exponent = min((e for parsed in (*gold, *answer) for e in _exponents(parsed)), default=0)
    places = max(_DECIMAL_PLACES, _SIGNIFICANT_DIGITS - 1 - exponent)
    digits = _DIGITS_OF_A_DIFFERENCE + places - _DECIMAL_PLACES
    return verify(gold, answer, places, digits, timeout_seconds=None)


def _exponents(parsed: Any) -> Iterator[int]:
    """Yield the power of ten of each number in a parsed answer."""
    if getattr(parsed, "is_number", False):
        with suppress(Exception):  # SymPy raises many things for what it cannot evaluate.
            yield max(Decimal(str(abs(parsed.doit().evalf()))).adjusted(), _LOWEST_EXPONENT)
        return
    for part in parsed if getattr(parsed, "is_Matrix", False) else getattr(parsed, "args", ()):
        yield from _exponents(part)


@lru_cache(maxsize=4096)
def _parse(latex: str) -> list[Any]:
    latex = " ".join(latex.translate(PLAIN_NUMERALS).split())
    latex = _SCALE.sub(_multiply_out, latex)
    for pattern, replacement in _RESPELLINGS:
        latex = pattern.sub(replacement, latex)
    boxed = "\\boxed{" + latex + "}"
    return parse(boxed, _LATEX_ONLY, extraction_mode="first_match", parsing_timeout=None)


def _multiply_out(scale: re.Match[str]) -> str:
    r"""Respell `million` or `\text{million}` as a factor, and keep the braces balanced."""
    opening, word, closing = scale.groups("")
    rest = "" if opening and closing else opening + closing
    return rf" \times {_SCALES[word.lower()]}{rest}"
