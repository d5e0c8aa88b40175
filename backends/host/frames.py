"""A frame: the arguments of a call, as the native launcher reads them.

Each argument is a word for its value or address, then a tag, then for an array its sizes and its strides.
"""

from collections.abc import Sequence

NONE, BOOL, INT, FLOAT, ARRAY = range(5)  # the low bits of a tag; an array adds its rank to ARRAY
DTYPE_SHIFT = 16  # of an array's DLDataType
READ_ONLY = 1 << 48
HEAD_WORDS = 2


def array_tag(dtype_word: int, rank: int) -> int:
    return ARRAY + rank + (dtype_word << DTYPE_SHIFT)


def rank_in(tag: int) -> int:
    return max(tag % (1 << DTYPE_SHIFT) - ARRAY, 0)


def starts(tags: Sequence[int]) -> list[int]:
    """The word at which each argument begins."""
    found = [0]
    for tag in tags:
        found.append(found[-1] + HEAD_WORDS + 2 * rank_in(tag))
    return found[:-1]
