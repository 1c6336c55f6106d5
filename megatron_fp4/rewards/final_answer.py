"""Finds the answer that a response marks as final, or that is all that it holds.

Unmarked prose is never searched: "I cannot solve problem 5" has no answer.
"""

import re
from collections.abc import Iterator

PLAIN_NUMERALS = str.maketrans("−–：０１２３４５６７８９", "--:0123456789")

# A response that repeats boxes to its length limit must not cost quadratic time.
_MOST_BOXES = 64
# A marked answer may be a sentence of this many words, and an unmarked one a name of this many.
_LONGEST_SENTENCE = 30
_LONGEST_NAME = 4

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_STATEMENT = re.compile(
    r"""
    (?: \banswer \** (?: \s+ is \b \** :? | [ ]? : )
      | (?<!\#) \#{4} (?! \# | \s* (?: \d+ [.)] \s+ )? \** [a-z]{2} )  # Not a Markdown heading.
      | ^ [\#* ]{0,9} (?: final [ ] )? answer [* ]{0,9} \n  # A heading.
      | 答案 (?: [是为] :? | : )
      | <answer> )
    [\s*]*
    (?= (?P<text> \$\$ .{1,999}? \$\$ | \\\[ .{1,999}? \\\]
                 | (?: (?! </answer> | \.\s ) [^\n。] ){1,500} ) )
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL | re.MULTILINE,
)
# A number with all that changes its value: a tail such as the 23 of 10^23 must never stand alone.
_NUMBER = r"""
    (?: \d{1,3} (?: (?: , | \{,\} | \\, ) \d{3} )+ (?!\d) | \d+ | (?<![\w.]) (?=\.\d) ) (?: \.\d+ )?
    (?: [eE] [-+]? \d+ \b | (?: [ ] \d+ )? / \d+ | [ ]? (?: [x×*] | \\times ) [ ]? 10 (?=\^)
      | : (?!00) \d\d? \b )?
    (?: \^ (?: -? \d+ | \{ -? \d+ \} ) | [²³] | (?: [kKMB] | bn ) \b )?
"""
# Words after a number that change its value. A quantity includes them, so "3 million" is never 3.
_MODIFIERS = r"""
    (?: [ -] (?i:
        (?: hundred | thousand | [mb]illion | trillion ) (?: th )? s? | dozens? | squared | cubed
      | factorial | pi | halves | thirds | (?: four | fif | six | seven | eigh | nin | ten ) ths
      | and [ ] (?: an? | one | two | three ) [ -] (?: half | thirds? | quarters? )
      | or [ ] (?: more | less | fewer ) ) \b )*
"""
_FORMULA = r"""
    \\ (?: [dt]?frac | sqrt ) (?: \{ (?: [^{}] | \{ [^{}]{0,99} \} ){1,99} \} ){1,2}
    | \\pi\b | sqrt \( \d+ \)
"""
_QUANTITY = re.compile(
    r"""(?:
      \$\$ ([^$]+) \$\$
    | \\\[ (.{1,500}?) \\\]
    | \\\( (.{1,500}?) \\\)
    | (?<![\\\d]) \$ ([^$\s] (?: [^$\n]* [^$\s] )?) \$ (?!\d)  # Not two prices, as in $5 or $6.
    """
    rf"| ( (?: (?<![\w)]) [-±] \$? )? (?: {_NUMBER} | {_FORMULA} ) (?: {_FORMULA} )? %? )"
    rf") (?P<modifiers> {_MODIFIERS} )",
    re.VERBOSE | re.DOTALL,
)
# What joins two values into a list: "4, 5", "4 and 5", "4 apples or maybe 5".
_CONJUNCTION = re.compile(
    r"""(?: ,? \s* (?: , | and )
          | (?: [a-z]+ (?: [ ] [a-z]+ )? [ ]? )? [,(]? [ ]? \b (?: or | maybe | perhaps )
            (?: [ ] [a-z]+ ){0,2} )
        \s+ \$?""",
    re.VERBOSE,
)
# Digits that belong to a unit or a name, as in m^2, x_1 and H2O.
_NAME_WITH_DIGITS = re.compile(r"(?:[a-zA-Z][\^_]\{?-?\d+|(?<![\w\\])[a-zA-Z]{1,2}\d)\Z")
_NEGATIVE = re.compile(r"\bnegative (?=\$?\d)", re.IGNORECASE)
# What rules out the value after it. "No more than 5" does not, and often is the answer.
_DENIAL = re.compile(
    r"""
    (?: (?: \bnot | \bcannot | n['’]t | \bnever | \bneither | \bnor )
        (?: [ ] (?: be | equal | to | exactly ) ){0,3}
      | \b (?: instead [ ] of | (?: rather | other ) [ ] than )
      | (?<!no[ ]) (?<!not[ ]) \b (?: less | fewer | more | greater ) [ ] than )
    [ *$€£¥]* \Z
    """,
    re.IGNORECASE | re.VERBOSE,
)
NEGATION = re.compile(
    r"\b(?:not|cannot|never|unable|wrong|incorrect|unknown|unsure)\b|n['’]t\b", re.IGNORECASE
)
_REJECTED = re.compile(r"\bis(?: not|n['’]t| wrong| incorrect| impossible)\b", re.IGNORECASE)
_WORD = re.compile(
    r"(?<![\\\w{])(?!sqrt|sin\b|cos\b|tan\b|log\b)(?:[^\W\d_]{3,}|or\b|is\b|[\u4e00-\u9fff])"
)
_VARIABLE = re.compile(r"[a-zA-Z](?:_\{?\w+\}?)?")
# What may stand between "the answer is" and its value.
_ADVERBS = re.compile(
    r"(?:(?:\w+ly|about|equal to|indeed|just|therefore|thus|then)\b[\s,]*)*[*$€£¥]*"
)
# What praises or doubts an answer, as in "this answer is right in all 3 cases".
_COMMENT = re.compile(
    r"(?:\w+ly )?(?:100\s?%\s+)?(?:(?:in)?correct|wrong|(?:in)?valid|certain|consistent|right \w)"
)
# Where a sentence goes on from its answer to a reason or an aside.
_ASIDE = re.compile(r",? \b(?:because|since)\b|, (?:which|as)\b")
# In "the least k is 12" the value follows the verb, but not in "12, which is 3 times 4".
_COPULA = re.compile(r"(?<!which )(?<!that )(?<!there )\b(?:is|are|equals)\b", re.IGNORECASE)
# In "after 3 days she has 12" the first number only sets the scene.
_SCENE = re.compile(r"(?:after|at|for|from|in|of|on|over|with)\s+(?:the\s+)?\$?\d", re.IGNORECASE)
_SUPPOSING = re.compile(
    r"(?:\b(?:if|suppose|assume|whether|doubt)|(?:not|n['’]t) (?:think|say|believe|sure|true))"
    r"(?: that)? the (?:\w+ )?$"
)
# What may follow a number in a response that is only a value, as in "18 square feet".
_UNIT = re.compile(r"(?: ?(?!(?:is|are|or|no)\b)[^\W\d_]+\b(?:\^\d)?/?){0,2}")
# What joins the boxes of one answer, as in "$x = \boxed{2}$ or $x = \boxed{5}$".
_FILLER = r"(?:[\s$*},;/]|\\[][(),; \\]|\\q?quad|\\text\w*\{)*+"
_BETWEEN_BOXES = re.compile(
    rf"{_FILLER}(?:and|or)?{_FILLER}(?:maybe|perhaps|possibly|else)?{_FILLER}"
    rf"(?:[a-z](?:_\{{\w\}}|\w{{0,2}})\s*={_FILLER})?",
    re.IGNORECASE,
)


def final_answer(response: str, prompt: str = "", *, is_cut: bool = False) -> str | None:
    """Return the last boxed or stated answer outside the thinking, or the response's only value.

    The chat template may have opened a think block at the end of `prompt`. If the response
    `is_cut`, only a box, a plain statement or a lone number or word counts.
    """
    opened = "<think>" if prompt.rstrip().endswith("<think>") else ""
    text = (opened + response).rpartition("</think>")[2].translate(PLAIN_NUMERALS)
    text = _NEGATIVE.sub("-", text)
    if "<think>" in text:
        return None
    claims = filter(_is_claim, _STATEMENT.finditer(text))
    statements = [(found, value) for found in claims if (value := _value(found["text"]))]
    stated = [(found.start(), value) for found, value in statements if _is_plain(found)]
    if marked := [*_box_lists(text), *stated]:
        # An empty box often just quotes the instructions.
        return max(marked, key=lambda mark: (bool(mark[1]), mark[0]))[1]
    if is_cut:
        bare = text.strip()
        return unwrap(bare) if _QUANTITY.fullmatch(bare) or bare.isalpha() else None
    return statements[-1][1] if statements else _lone_value(unwrap(text))


def _lone_value(text: str) -> str | None:
    """Return the value of a response that is only a formula, a number with its unit, or a name."""
    if not text or "\n" in text:
        return None
    if not _WORD.search(text):
        return text
    if NEGATION.search(text):
        return None
    if first := _QUANTITY.search(text):
        is_alone = first.start() == 0 and _UNIT.fullmatch(text, first.end())
        return _quantity(first) if is_alone else None
    return text if len(text.split()) <= _LONGEST_NAME and not _COPULA.search(text) else None


def _box_lists(text: str) -> Iterator[tuple[int, str]]:
    """Yield the position and content of each box, joined with the boxes listed just before it."""
    values: list[str] = []
    last_end = 0
    for box, end in _boxes(text):
        value = text[box.end() : end].strip().removesuffix(".")
        if not (values and _BETWEEN_BOXES.fullmatch(text[last_end + 1 : box.start()])):
            values = []
        if value and value not in values:
            values = [*values[-_MOST_BOXES:], value]
        last_end = end
        yield box.end(), ", ".join(values)


def _boxes(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each box that closes, and the position of its closing brace."""
    boxes = {box.end(): box for box in _BOX.finditer(text)}
    opened: list[int] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened and (start := opened.pop()) in boxes:
            yield boxes[start], brace.start()


def _value(said: str) -> str:
    """Return the value in the text after a marker such as `Answer:` or `####`, or ""."""
    said = _ASIDE.split(said, maxsplit=1)[0]
    if not _WORD.search(said):
        return unwrap(said)
    if len(said.split()) > _LONGEST_SENTENCE:
        return ""
    if not _QUANTITY.search(said):
        return unwrap(said)
    if "=" in said:  # "9 * 2 = 18 dollars" ends on its result.
        return "".join(_quantities(said)[-1:])
    values = _quantities(said)
    is_led_by_value = _leads_with_quantity(said) and not _VARIABLE.fullmatch("".join(values[:1]))
    if not is_led_by_value and (verb := _COPULA.search(said)):
        values = _quantities(said[verb.end() :]) or values
    elif _SCENE.match(said):
        values = values[1:] or values
    return next((value for value in values if not _VARIABLE.fullmatch(value)), "".join(values[:1]))


def _is_claim(statement: re.Match[str]) -> bool:
    """Whether a statement gives an answer, and does not just suppose one or comment on one."""
    start = statement.start()
    before = statement.string[max(start - 40, 0) : start].lower()
    is_comment = before.endswith("this ") or _COMMENT.match(statement["text"])
    return not (_SUPPOSING.search(before) or (is_comment and not _is_label(statement)))


def _is_plain(statement: re.Match[str]) -> bool:
    """Whether a statement surely gives a value. Any other counts only if nothing else is marked."""
    said = statement["text"]
    if not _WORD.search(said) or _leads_with_quantity(said):
        return True
    # "Check the answer: it holds for all 3 cases" has the colon of a label, but is none.
    is_object = statement.string.endswith(
        (" the ", " this ", " our ", " my "), 0, statement.start()
    )
    is_tag = statement[0].startswith("<")
    has_value = is_tag or len(said.split()) == 1 or bool(_QUANTITY.search(said))
    return _is_label(statement) and has_value and not is_object


def _is_label(statement: re.Match[str]) -> bool:
    return statement[0].rstrip("* \n").lower().endswith((":", ">", "#", "answer"))


def _leads_with_quantity(said: str) -> bool:
    first = _QUANTITY.search(said)
    return first is not None and bool(_ADVERBS.fullmatch(said[: first.start()]))


def _quantities(sentence: str) -> list[str]:
    """Return the formulas and numbers that a sentence asserts.

    That leaves out the 5 in "7, not 5", in "5 is wrong" and in "I cannot solve problem 5". And
    "4 or 5" is one list, so a hedge matches neither.
    """
    found: list[tuple[list[str], bool]] = []
    end = 0
    for match in _QUANTITY.finditer(sentence):
        if _NAME_WITH_DIGITS.search(sentence, max(match.start() - 3, 0), match.end()):
            continue
        before = sentence[end : match.start()]
        if not (found and _CONJUNCTION.fullmatch(before.lstrip())):
            clause = re.split(r"[,;]|\bbut\b", before)[-1]
            is_rejected = _REJECTED.match(sentence[match.end() :].lstrip("* "))
            found.append(
                ([], bool(_DENIAL.search(before) or NEGATION.search(clause) or is_rejected))
            )
        found[-1][0].append(_quantity(match))
        end = match.end()
    return [", ".join(values) for values, is_denied in found if not is_denied]


def _quantity(match: re.Match[str]) -> str:
    value = next(group for group in match.groups() if group is not None)
    return unwrap(value) + match["modifiers"]


def unwrap(text: str) -> str:
    """Drop maths delimiters, currency signs, emphasis and a closing full stop."""
    bare = re.sub(r"\\?\$|(?<!\\)\\[][()]|[€£¥]", "", text)
    inner = bare.strip().rstrip(".。* \n").lstrip("* ")
    return f"{inner}*" if inner.endswith("^") else inner  # The star of z^* is no emphasis.
