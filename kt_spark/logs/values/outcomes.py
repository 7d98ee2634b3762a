"""What the values of the `correct` column mean. In: that column as text. Out: scores, hints and blanks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kt_core.settings import Outcomes
from kt_spark.logs.values.ids import canonical

RIGHT, WRONG, HINT, BLANK = "right", "wrong", "hint", "blank"
BLANK_WORDS = ("na", "n/a", "nan", "null", "none", "#n/a", "\\n", "<na>")
_SCORE_OF_MEANING: dict[str | None, float] = {RIGHT: 1, WRONG: 0, HINT: 0}
_WORDS = {
    # The last three of each are a spreadsheet's TRUE and FALSE in German, French and Spanish.
    **dict.fromkeys(("true", "t", "yes", "y", "correct", "right", "wahr", "vrai", "verdadero"), RIGHT),
    **dict.fromkeys(("false", "f", "no", "n", "incorrect", "wrong", "falsch", "faux", "falso"), WRONG),
    **dict.fromkeys(("hint", "initial_hint", "hint_level_change"), HINT),
    **dict.fromkeys(BLANK_WORDS, BLANK),
}


class Scores(NamedTuple):
    value: NDArray[np.float64]  # From 0 to 1, or NaN.
    is_hint: NDArray[np.bool_]
    is_blank: NDArray[np.bool_]


def scores_of(text: pa.Array, own: Outcomes, words_of_format: Mapping[str, str]) -> Scores:
    listed = {RIGHT: own.right, WRONG: own.wrong, BLANK: own.blank}
    own_words = {canonical(word).casefold(): meaning for meaning, words in listed.items() for word in words}

    def meaning_of(value: str) -> str | float | None:
        word = canonical(value).casefold()
        if word in own_words:
            return own_words[word]
        usual = words_of_format.get(word) or _WORDS.get(word) or _meaning_of_number(word)
        # A list of right values replaces the usual ones. With `right: 2`, a 1 must not be right as well.
        return None if usual in (RIGHT, WRONG) and listed[str(usual)] else usual

    encoded = text.dictionary_encode()
    meanings = [*map(meaning_of, encoded.dictionary.to_pylist()), BLANK]
    index = np.asarray(encoded.indices.fill_null(len(meanings) - 1))
    values = [one if isinstance(one, float) else _SCORE_OF_MEANING.get(one, np.nan) for one in meanings]
    return Scores(
        np.array(values, np.float64)[index],
        np.array([one == HINT for one in meanings])[index],
        np.array([one == BLANK for one in meanings])[index],
    )


def _meaning_of_number(word: str) -> str | float | None:
    if "_" in word:  # Python would read 0_1 as 1.
        return None
    try:
        number = float(word.replace(",", "."))
    except ValueError:
        return None
    if number in (0, 1):
        return RIGHT if number else WRONG
    return number if 0 < number < 1 else None
