"""Finds the letter that a reply chooses."""

import re

_OPEN = r"(?:[-\s*_$(\[{\"'`]|\\[(\[]|\\(?:boxed|text|textbf|mathrm|mathbf)\{){0,12}"
_CLOSE = r"(?:[*_$)\]}\"'`]|\\[)\]]){0,6}"
_LETTER = rf"{_OPEN}(?i:(?:option|choice) {_OPEN})?(?P<letter>[A-Ja-j])(?![^\W_]|['\u2019-]\w|\.\w| ?[+=^])"
_IS = (
    r"[*_\"]{0,2}\s{0,4}(?:(?:to (?:the|this) question )?(?:is|(?:would|must|should) be)\b"
    r"(?:,? (?:therefore|thus|clearly),?)?[*_]{0,2}\s{0,4}[:=]?|[:=])"
)
# From the plainest way of stating an answer to the least plain. The first that occurs decides, by its last occurrence.
_STATEMENTS = [
    re.compile(rf"(?:(?i:(?<![a-z])answer{_IS}|<answer>)|\\boxed){_LETTER}"),
    re.compile(rf"(?i:\b(?:correct|right|best|final|my) (?:option|choice){_IS}){_LETTER}"),
    re.compile(rf"(?:(?i:\b(?:option|choice) )\(?|\()(?P<letter>[A-J]){_CLOSE}(?= is (?:the )?(?:correct|right)\b)"),
]
_OPENS_LINE = re.compile(rf"{_LETTER}(?:{_CLOSE}\.?$|[*_]{{0,2}}[.):]{_CLOSE} | is (?:the )?(?:correct|right|answer))")
_HEDGE = re.compile(rf"{_CLOSE}(?: or | and | & |/|, ?| )[*(]{{0,3}}(?:[A-HJ]\b|I\b(?![ '\u2019]))")
_GOES_ON = re.compile(r" (?!(?:because|since|as|is|which|given|based)\b)[a-z]")
_SPECIES = re.compile(r"\. [a-z]")  # As in E. coli.


def chosen_letter(text: str) -> str | None:
    """The last one stated as the answer, or else one that opens the last or the first line."""
    for statement in _STATEMENTS:
        for stated in reversed(list(statement.finditer(text))):
            letter, after = stated["letter"], text[stated.end() : stated.end() + 40]
            if _HEDGE.match(after):
                return None
            is_word = _GOES_ON.match(after) and (letter in "AI" or letter.islower())
            if not (is_word or (_SPECIES.match(after) and stated[0].endswith(f"is {letter}"))):
                return letter.upper()
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    letters = {opening["letter"].upper() for line in lines if (opening := _OPENS_LINE.match(line))}
    for line in (*lines[-1:], *lines[:1]):
        # Lines that open with several letters go through the options, and only a letter alone then picks one.
        if (opening := _OPENS_LINE.match(line)) and (len(letters) == 1 or opening.end() == len(line)):
            return opening["letter"].upper()
    return None
