from hypothesis import given
from hypothesis import strategies as st

from distsyn.data.cloze.duplicates import find_near_duplicates


def compute_edit_distance(source, target):
    row = list(range(len(target) + 1))
    for row_index, source_character in enumerate(source, 1):
        previous_row = row
        row = [row_index]
        for column, target_character in enumerate(target, 1):
            substitution_cost = previous_row[column - 1] + (source_character != target_character)
            row.append(min(previous_row[column] + 1, row[-1] + 1, substitution_cost))
    return row[-1]


@given(st.randoms(use_true_random=False), st.sampled_from([1, 3, 8]), st.integers(0, 50))
def test_index_finds_what_all_pairs_comparison_finds(rng, min_distance, text_length):
    texts = ["".join(rng.choices("abcdefgh", k=text_length))]
    for _ in range(12):
        text = rng.choice(texts)
        for _ in range(rng.randint(min_distance - 1, min_distance + 1)):
            offset = rng.randint(0, len(text))
            text = text[:offset] + rng.choice(["", "x"]) + text[offset + rng.randint(0, 1) :]
        texts.append(text)

    unique_indices = []
    for index, original_index in enumerate(find_near_duplicates(texts, min_distance)):
        near_indices = [
            other_index
            for other_index in unique_indices
            if compute_edit_distance(texts[other_index], texts[index]) < min_distance
        ]
        assert original_index in (near_indices or [None])
        if not near_indices:
            unique_indices.append(index)
