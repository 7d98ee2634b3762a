"""Dealing a log's files among tasks. Large Parquet files are cut between row groups, and text between lines."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kt_spark.engine.distributed import Distributed, Engine
from kt_spark.logs.decode import Decoder, Piece
from kt_spark.logs.files.container import LineTest, Share
from kt_spark.logs.files.listing import LogFile
from kt_spark.logs.files.streams import explained, read_span

BYTES_PER_PIECE = 8 << 20
_FARTHEST_LINE_END = 1 << 18
_ROWS_PER_TASK = 4_000_000
_ROWS_WORTH_OF_A_FILE = 1000


def pieces_of(engine: Engine, files: list[LogFile], decoder: Decoder) -> Distributed[list[Piece]]:
    text_shares = _text_shares(engine, files, decoder)
    pieces, costs = [], []
    for number, file in enumerate(files):
        n = 1 + file.size // BYTES_PER_PIECE if file.location.path.endswith(".parquet") else 1
        shares = text_shares.get(number) or [Share(k, n) for k in range(n)]
        pieces += [Piece(number, file, share) for share in shares]
        costs += [file.rough_rows / len(shares) + _ROWS_WORTH_OF_A_FILE] * len(shares)
    return engine.balanced_bundles(pieces, costs, _ROWS_PER_TASK)


def _text_shares(engine: Engine, files: list[LogFile], decoder: Decoder) -> dict[int, list[Share]]:
    """For each large file whose lines are its rows. They are counted first, so that they keep their numbers."""
    cuts = {number: cut for number, file in enumerate(files) if (cut := _cut_of(file, decoder))}
    if not cuts:
        return {}
    parts = [(files[number], cut.test, k, cut.n) for number, cut in cuts.items() for k in range(cut.n)]
    tasks = engine.spread(parts, min(len(parts), engine.cores))
    found, shares = iter(tasks.map(lambda part: _lines(*part)).collect()), {}
    for number, cut in cuts.items():
        own = [next(found) for _ in range(cut.n)]
        if all(lines.are_rows for lines in own):
            before = [0, *accumulate(lines.breaks for lines in own)]
            shares[number] = [Share(k, cut.n, lines.span, before[k], cut.header) for k, lines in enumerate(own)]
    return shares


class _Cut(NamedTuple):
    n: int
    test: LineTest
    header: list[str]


def _cut_of(file: LogFile, decoder: Decoder) -> _Cut | None:
    n = file.size // BYTES_PER_PIECE
    if n < 2 or not file.can_be_cut:
        return None
    with explained(file):
        container = decoder.open(Piece(0, file))
        test = container.line_test()
        is_like_ascii = b'"\n'.decode(container.encoding, "replace") == '"\n'
        return _Cut(n, test, container.header) if test and is_like_ascii else None


class _Lines(NamedTuple):
    span: range
    breaks: int
    are_rows: bool


def _lines(file: LogFile, test: LineTest, k: int, n: int) -> _Lines:
    """The k-th of n parts, with each end moved on to the start of a line."""
    first, last = (file.size * i // n for i in (k, k + 1))
    content = read_span(file, range(first, min(last + _FARTHEST_LINE_END, file.size)))
    start = content.find(b"\n") + 1 if k else 0
    end = content.find(b"\n", last - first) + 1 if k + 1 < n else len(content)
    text = content[start:end]
    breaks, returns = (np.flatnonzero(np.frombuffer(text, np.uint8) == mark) for mark in b"\n\r")
    has_lone_return = not np.isin(returns + 1, breaks).all()
    are_rows = breaks.size > 0 and not has_lone_return and test(text, breaks)
    return _Lines(range(first + start, first + end), breaks.size, are_rows)
