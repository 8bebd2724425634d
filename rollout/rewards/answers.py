"""Finds the answer in a reply. Every search is linear in the reply's length, whatever a model writes."""

import re
import string
from decimal import Decimal
from fractions import Fraction

END_OF_THOUGHT = "</think>"

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LINE = re.compile(r"\banswer[*_ \t]{0,8}:", re.IGNORECASE)

_CURRENCY = r"(?:\\?[$€£¥₹] ?)"
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after a word, a number or a bracket is a hyphen or a subtraction.
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)\]-])-{_CURRENCY}?)?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+))?")
MOST_DIGITS = 1000

_WRAPPING = r"(?:[\s*_$(\[{\"'`]|\\(?:text|textbf|mathrm|mathbf)\{){0,12}"
_CLOSING = r"[*_$)\]}\"'`]{0,6}"
_LEAD = (
    r"(?i:\b(?:answer|option|choice)[*_]{0,2}\s{0,4}(?:(?:is|would be|must be)\b[*_]{0,2}\s{0,4}[:=]?|[:=]))|\\boxed"
)
_STATED = re.compile(
    rf"(?:{_LEAD}){_WRAPPING}(?i:(?:option|choice) {_WRAPPING})?(?P<letter>[A-Ja-j])(?![^\W_]|['\u2019-]\w)"
)
_BARE = re.compile(
    rf"{_WRAPPING}(?i:(?:option|choice) )?(?P<letter>[A-Ja-j])"
    rf"(?:{_CLOSING}\.?$|[*_]{{0,2}}[.):]{_CLOSING} | is (?:the )?(?:correct|right|answer))"
)
_HEDGE = re.compile(rf"{_CLOSING}(?: or | and |/|, ?){_WRAPPING}(?:[A-HJ]\b|I\b(?![ '\u2019]))")
_GOES_ON = re.compile(r" (?!because\b|since\b|as\b|is\b|which\b)[a-z]")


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
    marks = list(_ANSWER_LINE.finditer(text))
    if not marks:
        return None
    line = text[marks[-1].end() :].lstrip("*_ \t\r\n").partition("\n")[0]
    return last_boxed(line) or line.strip("*_$ \t\r").rstrip(".*_$ ").removeprefix("\\(").removesuffix("\\)")


def last_number(text: str) -> Fraction | None:
    plain = text.replace("{,}", ",").replace(",\\!", ",").replace("\u2212", "-")
    numbers = list(_NUMBER.finditer(plain))
    if not numbers or len(numbers[-1][0]) > MOST_DIGITS:
        return None
    last = numbers[-1]
    if not (bottom := int(last["bottom"] or 1)):
        return None
    return Fraction(Decimal(last["top"].replace(",", ""))) / (-bottom if last["minus"] else bottom)


def chosen_letter(text: str) -> str | None:
    """The last one stated as the answer, or else one that opens the last or the first line."""
    for stated in reversed(list(_STATED.finditer(text))):
        letter, following = stated["letter"], text[stated.end() : stated.end() + 40]
        if _HEDGE.match(following):
            return None
        # "A", "I" and a small letter are words, if the sentence goes on.
        if not (_GOES_ON.match(following) and (letter in "AI" or letter.islower())) and not re.match(
            r"\.\w", following
        ):
            return letter.upper()
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    letters = {bare["letter"].upper() for line in lines if (bare := _BARE.match(line))}
    for line in (*lines[-1:], *lines[:1]):
        # Lines that open with several letters go through the options, and only a letter alone then picks one.
        if (bare := _BARE.match(line)) and (len(letters) == 1 or bare.end() == len(line)):
            return bare["letter"].upper()
    return None


def squad_words(text: str) -> list[str]:
    """SQuAD's normalisation: lower case, no punctuation, no articles."""
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", plain).split()
