"""A reward that checks a numerical answer: --rewards.function benchmark/recipes/answers.py:score"""

import re
from decimal import Decimal

# A minus sign counts only where it follows no operand, so that "10-3" ends with 3. Commas must part thousands.
NUMBER = re.compile(r"((?<![\w)])-)?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def final_number(text: str) -> Decimal | None:
    """The first number after the last ####, as GSM8K marks its answers, or else the text's last number."""
    _, mark, rest = text.replace("−", "-").rpartition("####")
    numbers = [Decimal(sign + digits.replace(",", "")) for sign, digits in NUMBER.findall(rest)]
    return numbers[0 if mark else -1] if numbers else None


def score(queries: list[str], responses: list[str], answer: list[object]) -> list[float]:
    """1 for the right number. Only one number counts, so a list of guesses gains nothing."""
    expected = [final_number(str(value)) for value in answer]
    if None in expected:
        raise ValueError(f"the answer {answer[expected.index(None)]!r:.60} holds no number")
    return [float(final_number(text) == number) for text, number in zip(responses, expected, strict=True)]
