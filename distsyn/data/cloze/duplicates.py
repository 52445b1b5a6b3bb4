"""Finds near-duplicate texts by Levenshtein distance, with a segment index instead of all-pairs comparison."""

from collections.abc import Iterable, Iterator

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

# Segment length -> (segment's position in its text, segment) -> indices of the texts that have it.
type _SegmentIndex = dict[int, dict[tuple[int, str], list[int]]]


def find_near_duplicates(texts: Iterable[str], min_distance: int) -> Iterator[int | None]:
    """For each text, yield the index of the earlier text that it duplicates, or None if it is unique.

    Only unique texts are indexed, each as `min_distance` disjoint segments. Fewer than `min_distance` edits leave
    at least one of those segments intact.

    Args:
        texts: The texts, in order of priority.
        min_distance: Texts that are fewer edits apart than this are duplicates. At least 1.
    """
    unique_texts: dict[int, str] = {}
    segment_index: _SegmentIndex = {}
    for text_index, text in enumerate(texts):
        candidates = {index: unique_texts[index] for index in _find_candidates(segment_index, text, min_distance)}
        nearest = process.extractOne(text, candidates, scorer=Levenshtein.distance, score_cutoff=min_distance - 1)
        if nearest:
            _, _, original_index = nearest
            yield original_index
            continue
        yield None
        unique_texts[text_index] = text
        segment_length = len(text) // min_distance
        postings = segment_index.setdefault(segment_length, {})
        for position in range(min_distance):
            segment = text[position * segment_length : (position + 1) * segment_length]
            postings.setdefault((position, segment), []).append(text_index)


def _find_candidates(segment_index: _SegmentIndex, text: str, min_distance: int) -> list[int]:
    """Return, in ascending order, the indexed texts that share a segment with `text` at a feasible offset."""
    candidates: set[int] = set()
    min_length = max(len(text) - min_distance + 1, 0) // min_distance
    max_length = (len(text) + min_distance - 1) // min_distance
    for segment_length in segment_index.keys() & range(min_length, max_length + 1):
        postings = segment_index[segment_length]
        for position in range(min_distance):
            # Some intact segment is preceded by at most `position` edits, so it shifts by at most that.
            offset = position * segment_length
            for start in range(max(offset - position, 0), offset + position + 1):
                candidates.update(postings.get((position, text[start : start + segment_length]), ()))
    return sorted(candidates)
