"""Finds the answer in a reply. Every search is linear in the reply's length, whatever a model writes."""

import re
import string
from decimal import Decimal
from fractions import Fraction

END_OF_THOUGHT = "</think>"

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"^[-#>*_ \t]{0,8}(?:final )?answer[*_ \t]{0,8}:", re.IGNORECASE | re.MULTILINE)
_ANSWER_MARK = re.compile(r"(?<![a-z])answer[*_ \t]{0,8}:", re.IGNORECASE)
_MARKUP = {"$$": "$$", "\\[": "\\]", "\\(": "\\)", "$": "$", "`": "`"}

_CURRENCY = r"(?:\\?[$€£¥₹] ?)"
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
# A dash after a word, a number or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\]-])-{_CURRENCY}?)?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+))?")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?[\d.,]{1,40})\}\{(\d{1,40})\}")
_POWER_OF_UNIT = re.compile(r"(?<=[a-zA-Z}])\^\{?\d\}?")
MOST_DIGITS = 1000


def after_thought(reply: str) -> str:
    return reply.rpartition(END_OF_THOUGHT)[2]


def last_boxed(text: str) -> str | None:
    """None if there is no box, or the last one is not closed."""
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    rest, depth = text[boxes[-1].end() :], 0
    if not rest.startswith("{"):  # As in $\boxed 5$.
        return re.split(r"[$\s]", rest, maxsplit=1)[0] or None
    for brace in _BRACE.finditer(rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return rest[1 : brace.start()]
    return None


def last_answer_line(text: str) -> str | None:
    """A line that begins with the mark comes before a sentence that has it."""
    marks = list(_ANSWER_LINE.finditer(text)) or list(_ANSWER_MARK.finditer(text))
    if not marks:
        return None
    rest = text[marks[-1].end() :].replace("**", "").lstrip("*_ \t\r\n")
    line = rest.partition("\n")[0]
    for opening, closing in _MARKUP.items():
        inside, closed, after = (rest if len(opening) > 1 else line).removeprefix(opening).partition(closing)
        # Only words may follow: a second formula would be a second answer.
        if rest.startswith(opening) and closed and re.fullmatch(r"[^\d$\\]*", after.partition("\n")[0]):
            line = inside
            break
    return last_boxed(line) or line.strip().strip("*_$. ")


def plain_digits(text: str) -> str:
    """Without the separators of thousands that LaTeX and typography use, and with one kind of minus."""
    return _THOUSANDS.sub("", text).replace("\u2212", "-").replace("\u2013", "-")


def last_number(text: str) -> Fraction | None:
    numbers = list(_NUMBER.finditer(_POWER_OF_UNIT.sub("", _FRACTION.sub(r"\1/\2", plain_digits(text)))))
    if not numbers or len(numbers[-1][0]) > MOST_DIGITS:
        return None
    last = numbers[-1]
    if not (bottom := int(last["bottom"] or 1)):
        return None
    return Fraction(Decimal(last["top"].replace(",", ""))) / (-bottom if last["minus"] else bottom)


def squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, no punctuation, no articles."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", plain).split()
