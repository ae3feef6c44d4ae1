"""The date that a chat template writes, as Llama 3.2's does."""

import datetime
import functools
import json

from diffusiongemma_jax.core.errors import UsageError

_CODES = [*(f"%{code}" for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"), *(f"%-{code}" for code in "dHIjm")]


def parse_date(date: str) -> datetime.date:
    """The day that `date` names as YYYY-MM-DD, or today if it is empty."""
    if date == "":
        return datetime.date.today()
    try:
        day = datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        day = None
    if day is None or day.isoformat() != date:  # `fromisoformat` also takes 20260131 and week numbers.
        raise UsageError(f"{date!r} is not a date. Write it as YYYY-MM-DD, such as 2026-01-31.")
    return day


@functools.lru_cache(maxsize=8)
def template_on(day: datetime.date, template: str) -> str:
    """`template`, with a `strftime_now` that gives the start of `day`.

    It is a macro, because `transformers` lets nothing but plain data into a template.
    """
    filters = "".join(f" | replace('{code}', {json.dumps(day.strftime(code), ensure_ascii=False)})" for code in _CODES)
    body = "{% for piece in format.split('%%') %}{{ piece" + filters + " }}{{ '%' if not loop.last }}{% endfor %}"
    return "{% macro strftime_now(format) %}" + body + "{% endmacro %}\n" + template
