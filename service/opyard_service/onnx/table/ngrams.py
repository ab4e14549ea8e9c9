"""Counting the n-grams of integer tokens."""

import itertools
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, INT64, NDArray
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts, require_lengths
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Floats, Ints

MAX_COLUMNS = 2**24


@adapts(
    "TfIdfVectorizer",
    when="mode in ('TF', 'IDF', 'TFIDF') and max_skip_count >= 0 and min_gram_length > 0",
)
def tf_idf(
    x: Array,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats | None = None,
) -> Any:
    """`ngram_counts` says where the n-grams of each length begin in the pool."""
    if x.ndim not in (1, 2):
        raise InvalidValue(f"X has one or two axes, not {x.ndim}.")
    if not 0 <= min(ngram_indexes, default=-1) <= max(ngram_indexes, default=0) < MAX_COLUMNS:
        raise InvalidValue(f"ngram_indexes must have entries, from 0 up to {MAX_COLUMNS:,}.")
    spans = itertools.pairwise((*ngram_counts, len(pool_int64s)))
    pools = [np.array(pool_int64s[a:b], INT64).reshape(-1, n) for n, (a, b) in enumerate(spans, 1)]
    require_lengths(sum(map(len, pools)), ngram_indexes=ngram_indexes)
    columns = np.split(np.array(ngram_indexes), np.cumsum(list(map(len, pools))))

    tokens, width = cast(x, INT64), max(ngram_indexes) + 1
    counts = xp.zeros((*x.shape[:-1], width), FLOAT32)
    for n, (pool, column) in enumerate(zip(pools, columns, strict=False), 1):
        if not (min_gram_length <= n <= max_gram_length and len(pool)):
            continue
        for gap in range(1, 2 if n == 1 else max_skip_count + 2):
            if (windows := x.shape[-1] - (n - 1) * gap) <= 0:
                break
            grams = [tokens[..., at * gap : at * gap + windows] for at in range(n)]
            row, is_found = _looked_up(grams, pool)
            found = cast(is_found, FLOAT32)
            counts = xp.scatter_along_axis(counts, xp.take(column, row), found, reduce="add")

    counts = xp.minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or weights is None:
        return counts
    require_lengths(len(ngram_indexes), weights=weights)
    scales = np.ones(width, FLOAT32)
    scales[list(ngram_indexes)] = weights
    return counts * scales


def _looked_up(grams: list[Any], pool: NDArray) -> tuple[Any, Any]:
    """The row of `pool` that each n-gram is, and whether it is any. Token by token, this finds the
    number of its prefix among the pool's."""
    ours: Any = 0
    theirs: Any = 0
    is_found: Any = True
    for tokens, known in zip(grams, pool.T, strict=True):
        words, numbers = np.unique(known, return_inverse=True)
        prefixes, rows, theirs = np.unique(
            theirs * len(words) + numbers, return_index=True, return_inverse=True
        )
        word, is_word = _position(words, tokens)
        ours, is_prefix = _position(prefixes, ours * len(words) + word)
        is_found = is_found & is_word & is_prefix
    return xp.take(rows, ours), is_found


def _position(ordered: NDArray, values: Any) -> tuple[Any, Any]:
    at = xp.minimum(xp.searchsorted(ordered, values), len(ordered) - 1)
    return at, xp.take(ordered, at) == values
