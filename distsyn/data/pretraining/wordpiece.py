"""Trains a WordPiece vocabulary deterministically, from word counts that workers can compute in parallel."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
MAX_ALPHABET_SIZE = 1000
_MAX_REPETITIONS = 1000  # Of a word in one string for the trainer, which bounds its memory.


def count_normalized_words(texts: Iterable[str], lowercase: bool) -> Counter[str]:
    """Count the whitespace-separated words of `texts` after BERT's normalization."""
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    return Counter(word for text in texts for word in normalizer.normalize_str(text).split())


def train_wordpiece(word_counts: Mapping[str, int], vocab_size: int) -> dict[str, int]:
    """Return a mapping from at most `vocab_size` subword tokens to their ids, given `count_normalized_words`."""
    character_counts = Counter[str]()
    for word, count in word_counts.items():
        for character in word:
            character_counts[character] += count
    ranked_characters = sorted(character_counts, key=lambda character: (-character_counts[character], character))
    alphabet = sorted(ranked_characters[: min(MAX_ALPHABET_SIZE, vocab_size // 4)])
    rare_character = re.compile(f"[^ {re.escape(''.join(alphabet))}]")

    def iter_training_texts() -> Iterator[str]:  # The trainer accepts text, but not counts.
        for word, count in word_counts.items():
            text = rare_character.sub(" ", word) + " "
            for start in range(0, count, _MAX_REPETITIONS):
                yield text * min(count - start, _MAX_REPETITIONS)

    # The trainer assigns ids to the characters that it discovers in hash order, and breaks ties between merges by id.
    # Passing every one-character token in advance makes the result deterministic.
    initial_tokens = [*SPECIAL_TOKENS, *alphabet, *(f"##{character}" for character in alphabet)]
    trainer = trainers.WordPieceTrainer(vocab_size=vocab_size, special_tokens=initial_tokens, show_progress=False)
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.train_from_iterator(iter_training_texts(), trainer)
    return dict(tokenizer.get_vocab())
