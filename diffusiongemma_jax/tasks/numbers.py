"""Reads a number, in plain text or LaTeX, as an exact fraction. Callers bound the length of the text."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

_LONGEST_NUMBER = 100
_ROUNDED_DIGITS = 6  # as in math-verify
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SHORT_SCALES = {"k": "thousand", "K": "thousand", "M": "million", "B": "billion", "bn": "billion"}
SHORT_SCALE = re.compile(rf"(?<=\d)(?:{'|'.join(_SHORT_SCALES)})\b")

TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf|tt)|mbox|boldsymbol|bm|emph|underline) ?"

# In order. None changes what a formula means.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"[−–‐‑]|(?:\\text)?\{[-−]\}", "-"),
        (r"⁄", "/"),
        (r"<<[^<>]*=[^<>]*>>", ""),  # GSM8K's notes for a calculator
        (r"(?<!\\)\\! ?|\\(?:left|right|displaystyle|[bB]igg?[lr]?)(?![A-Za-z])", ""),
        (r"(?<!\\)\\[,;: ()\[\]]|\\(?:q?quad|thinspace)|~|`", " "),
        (r"\\(?:text)?color\{\w+\}|\\num(?=\{)", r"\\text"),
        (r"\\?[$€£¥₹]|\\(?:textdollar|pounds|euro)\b", ""),
        (r"\\%", "%"),
        (r"\^ ?\{? ?\\circ(?:(?<=\{\\circ)\})?|\\(?:text)?degree\b", "°"),
        (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
        (r"\\frac ?(?:(\d)|\{ ?(-?\d+) ?\}) ?(?:(\d)|\{ ?(-?\d+) ?\})", r"\\frac{\1\2}{\3\4}"),
        (r"(?<=\d)(?<!\b0)\{,\} ?(?=\d{3}(?!\d))", ","),
        (r"(?<=\d), (?=0\d\d(?!\d))", ","),  # No item of a list starts with a 0.
        (r"\^\{?(\\\w+\{(?:st|nd|rd|th)\})\}?", r"\1"),
        (r"\\frac\{((?:\\text|\\mathrm)\{[a-z ]+\})\}\{(?:\\text|\\mathrm)\{[a-z ]+\}\}", r"\1"),  # km over h
        (r"(?<=\d)\{[,.]\}(?=\d)", "."),  # LaTeX's decimal comma
        (r"\s+", " "),
    )
]

_WHOLE = r"""(?: [1-9]\d{0,2} (?: (?:,\d{3})+ | (?:[ ]\d{3})+ | (?:['’]\d{3})+ ) (?!\d)
             | [1-9]\d? (?:,\d\d)+ ,\d{3} (?!\d) | \d+ )"""  # The second form is India's, as in 1,20,000.
_DECIMAL = rf"(?: {_WHOLE} (?:\.\d+)? | (?<![\w.]) \.\d+ )"
NUMBER = re.compile(
    rf"""
    # After a digit or a letter, a minus subtracts or joins.
    (?P<minus> (?<![\w)}}]) - | ^(?:-|minus)[ ] | \b(?i:negative)[ ] )?
    (?: (?: (?P<whole>{_WHOLE}) [ ]? )? \\frac\{{ (?P<top>-?{_DECIMAL}) \}}\{{ (?P<bottom>-?{_DECIMAL}) \}}
      | (?: (?P<plain_whole>{_WHOLE}) [ ] (?:and[ ])? (?=\d\d?/) )?
        (?P<plain_top>{_DECIMAL}) / (?P<plain_bottom>{_DECIMAL})
      | (?P<decimal>{_DECIMAL})
        (?: [eE] (?P<exponent>[-+]?\d{{1,3}}) \b
          | [ ]? (?:\\times|\\cdot|[×x*]) [ ]? 10\^ (?P<power>\d(?!\d)|\{{[-+]?\d{{1,3}}\}})
          | :00\b )? )
    (?: [ ] (?P<scale>(?i:{"|".join(SCALES)})) \b )?
    (?P<percent> [ ]? (?:%|percent\b) )?
    """,
    re.VERBOSE | re.ASCII,
)

_SHORT_UNITS = "[ckmd]m|[km]g|m[lL]|ft|in|yd|mi|lbs?|oz|hrs?|min|sec|mph|kph|sq|[ap]m|[AP]M"
_UNIT_POWER = re.compile(
    rf"(?:(?<![A-Za-z\\])({_SHORT_UNITS}|(?<=[ /])[ms]|units|inches|feet|meters|metres|miles)"
    rf"|({TEXT_COMMAND}\{{[A-Za-z /.]+\}})) ?\^(?:[23]|\{{-?[123]\}})"
)
_TEXT = re.compile(TEXT_COMMAND + r"\{((?:[^{}]|\{[^{}]*\})*)\}")
# Words may stand around a number. A lone letter beside it is a variable, unless it is a common unit.
_BEFORE = re.compile(r"(?:[^\W\d_]{2}(?:[^\W\d_]|[ ,.:'’])*[ ])?\+?")
_AFTER = re.compile(
    rf"""
    (?: (?: °(?:[ ]?[CF]\b)? | (?:st|nd|rd|th)\b                     # 5 °C, 5th
          | [ ]?(?:{_SHORT_UNITS}|[apAP]\.[mM])\b | [ ][mgshlL]\b     # 5kg, 5 m
          | [ ]?/[ ]?[a-z]{{2}}                                      # 5/day
          | [ ]\(?[^\W\d_]{{3}} | [ ]?[\u3040-\ud7a3]                  # 5 hats, and words without spaces
          | [ ](?:an?|of|on|at|to|by)[ ][a-z]{{2}} )                 # 5 a day
        (?:[^\W\d_]|[ ,./'’()-])* )?
    """,
    re.VERBOSE,
)
_CHANGES_THE_VALUE = re.compile(
    r"(?i)\b(?:not|pi|sqrt|root|log|ln|sin|cos|tan|squared|cubed|factorial|half|halves|thirds?|(?:four|fif)ths?)\b"
    r"|(?:\b(?:than|least|most|over|under|minus|twice) #|# (?:or|plus|minus)\b)"
)
_TRAILING_UNIT = re.compile(rf"(?<=[\w)}}]) ?{TEXT_COMMAND}\{{ ?([A-Za-z ./]+?) ?\}}(?:\^\{{?\d\}}?)?$")


class Number(NamedTuple):
    value: Fraction
    is_percent: bool = False  # The value of 50% is 50.
    rounding: Fraction = Fraction(0)  # how far a long decimal may be from what it stands for
    scale: str = ""  # the word, such as million, by which the value has been multiplied

    def equals(self, other: "Number") -> bool:
        """Exactly, except that 0.333333 is 1/3, and that 50% is both 50 and 0.5."""
        if self.is_percent and not other.is_percent:
            return other.equals(self)
        scales = (1, 100) if other.is_percent and not self.is_percent else (1,)
        return any(
            abs(self.value * scale - other.value) <= max(self.rounding * scale, other.rounding) for scale in scales
        )


def tidy(text: str) -> str:
    """One spelling for signs, separators, fractions and spaces, without currency signs or LaTeX's delimiters."""
    text = re.sub("(?=[¼-¾⅐-⅞])", " ", text)  # or else 3½ would become 31/2
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text.strip(" *").rstrip(" *.,;")


def as_words(text: str) -> str:
    """Tidy text with `\\text{…}` unwrapped, and without the powers of units, so that cm² holds no number."""

    def unwrap(match: re.Match[str]) -> str:
        is_short_unit = re.fullmatch(" ?(?!or|pi|[eikKMB] ?$)[A-Za-z]{1,2} ?", match[1])
        return " unit " if is_short_unit and match.start() else f" {match[1]} "

    for _ in range(3):
        text = _TEXT.sub(unwrap, _UNIT_POWER.sub(r"\1\2", text))
    return " ".join(text.replace("**", "").split()).rstrip(".")


def spell_scales(text: str) -> str:
    """70k is 70 thousand. This is only for text that is known to be a number, as k may be a variable."""
    return SHORT_SCALE.sub(lambda scale: f" {_SHORT_SCALES[scale[0]]}", text)


def changes_the_value(before: str, after: str) -> bool:
    """Whether the words around a number make it stand for another, as in "at least 5" and "5 squared"."""
    return bool(_CHANGES_THE_VALUE.search(f"{before}#{after}"))


def without_unit(formula: str) -> str:
    """A tidy formula without degree signs, or a unit such as `\\text{ cm}^2` at its end."""
    formula = formula.replace("°", "")
    unit = _TRAILING_UNIT.search(formula)
    if unit is None or unit[1] in ("e", "i", "k", *SCALES) or changes_the_value("", f" {unit[1]}"):
        return formula
    return formula[: unit.start()]


def as_number(text: str) -> Number | None:
    """The value of tidy text that is one number, with any units or words around it. None for a formula or a list."""
    text = as_words(text)
    match = NUMBER.search(text)
    if match is None or len(match[0]) > _LONGEST_NUMBER:
        return None
    before = text[: match.start()]
    after = text[match.end() :]
    if not _BEFORE.fullmatch(before) or not _AFTER.fullmatch(after) or changes_the_value(before, after):
        return None
    try:
        return _read(match)
    except ZeroDivisionError:
        return None


def _read(match: re.Match[str]) -> Number:
    factor = Fraction(10) ** int((match["exponent"] or match["power"] or "0").strip("{}"))
    scale = (match["scale"] or "").lower()
    factor *= SCALES.get(scale, 1)
    if match["decimal"]:
        value = _decimal(match["decimal"])
        rounding = _rounding(match["decimal"])
    else:
        fraction = _decimal(match["top"] or match["plain_top"]) / _decimal(match["bottom"] or match["plain_bottom"])
        value = _decimal(match["whole"] or match["plain_whole"] or "0") + fraction
        rounding = Fraction(0)
    return Number((-value if match["minus"] else value) * factor, bool(match["percent"]), rounding * factor, scale)


def _decimal(written: str) -> Fraction:
    return Fraction(re.sub("[, '’]", "", written))


def _rounding(written: str) -> Fraction:
    places = len(written.partition(".")[2])
    if min(places, len(written.replace(".", "").lstrip("0"))) < _ROUNDED_DIGITS:
        return Fraction(0)
    # The second term covers a float that was printed in full, such as 0.30000000000000004.
    return max(Fraction(1, 2 * 10**places), _decimal(written) / 2**51)
