"""Draft tokens from a sequence's own text."""

from shardmesh_worker.runner.sequence import Sequence

NGRAMS = (6, 4, 3)


def ngram_drafts(sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
    return [_what_followed(one, n) if n else [] for one, n in zip(sequences, counts, strict=True)]


def _what_followed(sequence: Sequence, count: int) -> list[int]:
    """What came after the latest place where the text ended as it does now."""
    tokens, size = sequence.tokens, sequence.tokens.itemsize
    text = tokens.tobytes()
    for length in NGRAMS:
        ending, before = text[-length * size :], len(text) - size
        while (found := text.rfind(ending, 0, before)) > 0 and found % size:
            before = found + len(ending) - 1  # it straddled tokens
        if found >= 0:
            following = tokens[found // size + length :][:count].tolist()
            return (following * count)[:count]  # a text that repeats goes round again
    return []
