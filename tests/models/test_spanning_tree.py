from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from distsyn.data.datasets.conllu import find_tree_error
from distsyn.models.heads.biaffine import IGNORE_INDEX, MAX_DISTANCE, Biaffine, TreeLabels
from distsyn.models.heads.spanning_tree import compute_confidences, decode_spanning_trees


def stack_score_matrices(matrices):
    stacked_scores = np.full((sum(map(len, matrices)), max(map(len, matrices))), -np.inf, np.float32)
    for row, word_scores in zip(stacked_scores, (row for matrix in matrices for row in matrix), strict=True):
        row[: len(word_scores)] = word_scores
    return stacked_scores


def compute_tree_score(scores, heads):
    return sum(scores[index][head - 1 if head else index] for index, head in enumerate(heads))


@settings(max_examples=150)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(0, 10**6), st.sampled_from([-3, 0, 3]))
def test_decoding_finds_the_best_single_rooted_tree(lengths, seed, root_bonus):
    generator = np.random.default_rng(seed)
    # Small integer scores give many ties.
    matrices = [generator.integers(0, 6, (length, length)) + root_bonus * np.eye(length) for length in lengths]
    decoded_heads = np.split(decode_spanning_trees(stack_score_matrices(matrices), lengths), np.cumsum(lengths)[:-1])
    for scores, heads in zip(matrices, decoded_heads, strict=True):
        candidates = map(list, product(range(len(scores) + 1), repeat=len(scores)))
        trees = [tree for tree in candidates if tree.count(0) == 1 and not find_tree_error(tree)]
        assert heads.tolist() in trees
        assert compute_tree_score(scores, heads) == max(compute_tree_score(scores, tree) for tree in trees)


@pytest.mark.slow
@given(st.integers(2, 60), st.integers(0, 1000))
def test_decoding_equals_stanza(length, seed):
    from stanza.models.common.chuliu_edmonds import chuliu_edmonds_one_root

    stanza_scores = -np.random.default_rng(seed).exponential(size=(length + 1, length + 1))
    scores = stanza_scores[1:, 1:].copy()
    np.fill_diagonal(scores, stanza_scores[1:, 0])
    assert decode_spanning_trees(scores, [length]).tolist() == chuliu_edmonds_one_root(stanza_scores)[1:].tolist()


def test_biaffine_loss_equals_a_literal_loop():
    torch.manual_seed(0)
    scorer = Biaffine(input_size=6, hidden_size=4, num_relations=3, num_tags=5, dropout=0)
    nn.init.normal_(scorer.arc.weight)
    states = torch.randn(34, 6)
    lengths = [3, 30, 1]
    heads = torch.tensor([2, 0, IGNORE_INDEX, 30, *range(3, 31), 0, 0])
    relations = torch.randint(3, [34]).masked_fill(heads == IGNORE_INDEX, IGNORE_INDEX)
    gold = TreeLabels(heads, relations, torch.randint(5, [34]))

    expected = 0
    word_index = 0
    for sentence_states in states.split(lengths):
        vectors = [nn.functional.leaky_relu(scorer.project(state), 0.1).chunk(4) for state in sentence_states]
        for position, state in enumerate(sentence_states):
            expected -= scorer.tag(state).log_softmax(0)[gold.tags[word_index]]
            if heads[word_index] != IGNORE_INDEX:
                head_position = heads[word_index] - 1 if heads[word_index] else position
                distances = (torch.arange(len(sentence_states)) - position).clamp(-MAX_DISTANCE, MAX_DISTANCE)
                query = scorer.arc.weight @ vectors[position][0] + scorer.arc.bias
                arc_scores = torch.stack([candidate[1] @ query for candidate in vectors])
                arc_scores = arc_scores + scorer.distance.weight[distances + MAX_DISTANCE, 0]
                expected -= arc_scores.log_softmax(0)[head_position]
                dependent_vector = vectors[position][2]
                head_vector = vectors[head_position][3]
                features = torch.cat([dependent_vector, head_vector, dependent_vector * head_vector])
                expected -= scorer.relation(features).log_softmax(0)[gold.relations[word_index]]
            word_index += 1
    torch.testing.assert_close(scorer(states, lengths).compute_loss(gold), expected)


def test_confidence_is_the_mean_probability_of_the_chosen_heads():
    probabilities = [np.array([[0.3, 0.7], [0.6, 0.4]]), np.array([[1.0]])]  # The diagonal is ROOT.
    scores = stack_score_matrices([np.log(matrix) + 5 for matrix in probabilities])
    confidences = compute_confidences(torch.from_numpy(scores), np.array([2, 0, 0]), [2, 1])
    assert confidences == pytest.approx([(0.7 + 0.4) / 2, 1])
