"""The spelling of ids. In: a column of text. Out: the same column with one spelling for each id."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from kt_spark.arrays import contains

_INVISIBLE = "\u00ad\u200b\u2060\ufeff"
# pandas writes 12 as 12.0 once a column has a gap. 1.000 is left alone, since it may be a thousand.
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(?:[.,]0{1,2}|\.0{4,})")
_SCIENTIFIC = r"[0-9](?:[.,][0-9]+)?[eE]\+[0-9]{1,2}"
_MAY_NEED_MENDING = rf"[^ -~]|^-?[0-9]+[.,]0+$|^{_SCIENTIFIC}$"
_LARGEST_EXACT_DOUBLE = 2**53


def canonical(text: str) -> str:
    """12.0 is 12, é is é however it is encoded, and every kind of space is a space."""
    if not text.isascii():
        letters = (
            " " if unicodedata.category(letter) == "Zs" else letter for letter in text if letter not in _INVISIBLE
        )
        text = unicodedata.normalize("NFC", "".join(letters))
    text = text.strip()
    if whole := _WHOLE_NUMBER.fullmatch(text):
        number = Decimal(whole[1])
        # A larger double has been rounded. It is written as such, for `has_lost_digits` to find.
        return whole[1] if abs(number) < _LARGEST_EXACT_DOUBLE else f"{number:E}"
    if re.fullmatch(_SCIENTIFIC, text):
        number = Decimal(text.replace(",", "."))
        _, digits, exponent = number.as_tuple()
        is_round_number_from_r = "e" in text and len(digits) <= 2  # R writes 100000 as 1e+05.
        if number < _LARGEST_EXACT_DOUBLE and (exponent == 0 or (is_round_number_from_r and number % 1 == 0)):
            return str(int(number))
    return text


def canonical_ids(values: pa.Array, missing: tuple[str, ...] = ()) -> pa.Array:
    """Null where a value is empty, or is one of the words for `missing`."""
    encoded = values.dictionary_encode()
    distinct = encoded.dictionary
    is_missing = pc.is_in(distinct, pa.array(missing, pa.string()))
    is_suspect = pc.match_substring_regex(distinct, _MAY_NEED_MENDING)
    if not pc.any(pc.or_(is_missing, is_suspect)).as_py():
        return values
    mended = [canonical(text) or None for text in distinct.filter(is_suspect).to_pylist()]
    distinct = pc.replace_with_mask(distinct, is_suspect, pa.array(mended, pa.string()))
    return pc.if_else(is_missing, None, distinct).take(encoded.indices)


def has_lost_digits(ids: pa.Array) -> pa.Array:
    """For canonical ids: whether each is a number that was rounded on the way, such as 1.23457E+11."""
    if not contains(ids, "+"):
        return pa.nulls(len(ids), pa.bool_())
    return _of_distinct(ids, lambda distinct: pc.match_substring_regex(distinct, f"^{_SCIENTIFIC}$"))


def loose_form(ids: pa.Array) -> pa.Array:
    """In lower case, and with no leading zeros on a number: 007 is 7, and Ann is ann."""
    return _of_distinct(ids, _loosened)


def loose_dictionary(ids: pa.Array) -> pa.DictionaryArray:
    """The same values as `loose_form`, in the shape that is quickest to hash."""
    encoded = ids.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, _loosened(encoded.dictionary))


def _loosened(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(ids), r"^0*([0-9]+)(\.0+)?$", r"\1")


def _of_distinct(values: pa.Array, function: Callable[[pa.Array], pa.Array]) -> pa.Array:
    encoded = values.dictionary_encode()
    return function(encoded.dictionary).take(encoded.indices)
