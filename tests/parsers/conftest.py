import gzip
import re

import pytest
import torch

from distsyn.sentence import Document


@pytest.fixture(scope="session")
def read_ewt_paragraphs(real_data):
    """Return a function that reads the raw paragraphs of a split of UD English EWT."""

    def read_paragraphs(split):
        with gzip.open(real_data / f"data/ud-ewt/en_ewt-ud-{split}.conllu.gz", "rt", encoding="utf-8") as file:
            blocks = re.split(r"^# new(?:par|doc).*\n", file.read(), flags=re.MULTILINE)
        texts = [" ".join(re.findall(r"^# text = (.*)", block, flags=re.MULTILINE)) for block in blocks]
        return [Document(str(index), text) for index, text in enumerate(texts) if text]

    return read_paragraphs


@pytest.fixture
def without_bf16(monkeypatch):
    """Hide the CPU's bf16 instructions, so that the parsers select int8."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
