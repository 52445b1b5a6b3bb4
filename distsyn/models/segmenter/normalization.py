"""Makes a tokenizer divide canonically equivalent Unicode text (NFC, NFD) in the same way."""

from collections.abc import Callable, Sequence
from unicodedata import normalize

import numpy as np

from distsyn.sentence import Document, Multiword, Sentence

type Tokenizer = Callable[[Sequence[Document]], list[list[Sentence]]]


def tokenize_normalized(documents: Sequence[Document], tokenizer: Tokenizer) -> list[list[Sentence]]:
    """Run `tokenizer` on the NFC form of `documents`. The words and offsets of the result are those of the input."""
    normalized_documents = [
        document if document.text.isascii() else document._replace(text=normalize("NFC", document.text))
        for document in documents
    ]
    document_sentences = tokenizer(normalized_documents)
    for index, (document, normalized) in enumerate(zip(documents, normalized_documents, strict=True)):
        if document.text != normalized.text:
            alignment = _Alignment(document, normalized.text)
            restored_sentences = map(alignment.restore_sentence, document_sentences[index])
            document_sentences[index] = [sentence for sentence in restored_sentences if sentence.words]
    return document_sentences


def _compute_decomposed_offsets(text: str) -> np.ndarray:
    """Return, for each offset in `text`, the corresponding offset in its NFD form."""
    return np.cumsum([0, *(len(normalize("NFD", character)) for character in text)])


class _Alignment:
    """Maps offsets in a document's NFC form to the document, through the NFD form that the two share."""

    def __init__(self, document: Document, normalized_text: str) -> None:
        self.document = document
        self.normalized_text = normalized_text
        original_offsets = _compute_decomposed_offsets(document.text)
        self.offsets = np.searchsorted(original_offsets, _compute_decomposed_offsets(normalized_text)).tolist()

    def _restore_span(self, start: int, end: int, text: str) -> tuple[int, int, str]:
        base_offset = self.document.offset
        original_start = self.offsets[start - base_offset]
        original_end = self.offsets[end - base_offset]
        # An expansion, such as "de" for the French token "du", does not occur in the text and stays as it is.
        if text == self.normalized_text[start - base_offset : end - base_offset]:
            text = self.document.text[original_start:original_end]
        return base_offset + original_start, base_offset + original_end, text

    def restore_sentence(self, sentence: Sentence) -> Sentence:
        multiwords = [Multiword(*self._restore_span(*token)) for token in sentence.multiwords]
        restored = Sentence([], [], [], multiwords, doc_id=sentence.doc_id)
        for normalized_span in zip(sentence.starts, sentence.ends, sentence.words, strict=True):
            start, end, word = self._restore_span(*normalized_span)
            if start < end:  # NFC turns a few characters into two, which a tokenizer may separate.
                restored.words.append(word)
                restored.starts.append(start)
                restored.ends.append(end)
        return restored
