"""Multiword token expansion, learned from a treebank: "don't" contains the words "do" and "n't"."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distsyn.data.word_features import normalize_word

MIN_CLITIC_HOST_COUNT = 3
MIN_CLITIC_FRACTION = 0.6  # Of the tokens that end with the clitic's letters.
MIN_EXCEPTION_COUNT = 4  # A rarer expansion is probably a typing error, as in "the travelers bag".


def _normalize_token(token: str) -> str:
    return normalize_word(token).lower()


class MultiwordRules(NamedTuple):
    """The field names are the keys of the stored JSON file."""

    clitics: list[str]  # Suffixes that are separate words on any host.
    exceptions: dict[str, list[str]]  # The words of each token for which the clitics give a wrong result.

    @classmethod
    def from_tokens(cls, tokens: Iterable[tuple[str, Sequence[str]]]) -> MultiwordRules:
        """Learn rules from (token, words) pairs. Each token gets its most frequent expansion."""
        expansion_counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
        for token, words in tokens:
            expansion_counts[_normalize_token(token)][tuple(map(_normalize_token, words))] += 1
        expansions = {token: list(counts.most_common(1)[0][0]) for token, counts in sorted(expansion_counts.items())}
        token_counts = {token: counts.total() for token, counts in expansion_counts.items()}

        clitic_rules = cls(_select_clitics(expansions, token_counts), {})
        exceptions = {}
        for token, words in expansions.items():
            is_reliable = expansion_counts[token][tuple(words)] >= MIN_EXCEPTION_COUNT or "".join(words) != token
            if is_reliable and (clitic_rules.expand_token(token) or [token]) != words:
                exceptions[token] = words
        return cls(clitic_rules.clitics, exceptions)

    def expand_token(self, token: str) -> list[str] | None:
        """Return the words of `token`, or None if it is a single word."""
        key = _normalize_token(token)
        words = self.exceptions.get(key)
        if words is None:
            return self._split_clitics(token, key)
        if len(words) == 1:
            return None
        if "".join(words) != key or len(key) != len(token):
            return [words[0].capitalize() if token[0].isupper() else words[0], *words[1:]]
        characters = iter(token)  # The words spell the token, so they keep its case and its apostrophe character.
        return ["".join(next(characters) for _ in word) for word in words]

    def _split_clitics(self, token: str, key: str) -> list[str] | None:
        if not key.endswith(tuple(self.clitics)):
            return None
        for clitic in self.clitics:
            if key.endswith(clitic) and key[: -len(clitic)][-1:] not in ("", "'"):
                host = token[: -len(clitic)]
                return [*(self.expand_token(host) or [host]), token[len(host) :]]
        return None


def _select_clitics(expansions: dict[str, list[str]], token_counts: dict[str, int]) -> list[str]:
    """Return the suffixes that are usually split off, longest first."""
    host_counts_by_suffix: dict[str, list[int]] = defaultdict(list)
    for token, words in expansions.items():
        if len(words) > 1 and "".join(words) == token:
            host_counts_by_suffix[words[-1]].append(token_counts[token])
    clitics = []
    for suffix, host_counts in sorted(host_counts_by_suffix.items(), key=lambda item: -len(item[0])):
        suffix_count = sum(count for token, count in token_counts.items() if token.endswith(suffix) and token != suffix)
        if len(host_counts) >= MIN_CLITIC_HOST_COUNT and sum(host_counts) >= MIN_CLITIC_FRACTION * suffix_count:
            clitics.append(suffix)
    return clitics
