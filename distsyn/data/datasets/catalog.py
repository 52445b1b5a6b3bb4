"""Downloads the datasets that their authors host, each pinned to a commit and verified by checksum."""

import shutil
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from distsyn.errors import UserError
from distsyn.storage.atomic import write_atomically
from distsyn.storage.fingerprints import compute_checksum

HOST = "https://raw.githubusercontent.com"

_TIMEOUT_SECONDS = 60


class HostedDataset(NamedTuple):
    """A dataset on `HOST`.

    Attributes:
        repository_path: The repository, the commit and any subdirectory.
        attribution: The authors and the licence.
        files: The SHA-256 checksum of each file, by name.
    """

    repository_path: str
    attribution: str
    files: dict[str, str]


DATASETS = {
    "ud-ewt": HostedDataset(
        "UniversalDependencies/UD_English-EWT/4c89b5833a70aa5ed3a00bad2f23f57992cc7df8",
        "UD English EWT 2.16, by Silveira, Dozat, de Marneffe, Manning, Schuster, Schneider and others. CC BY-SA 4.0.",
        {
            "en_ewt-ud-train.conllu": "3fb78e2b55482c8ee00caa653af436c88c9e5bc9a73ce26e4ae3ddc79d2b7e7b",
            "en_ewt-ud-dev.conllu": "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6",
            "en_ewt-ud-test.conllu": "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd",
        },
    ),
    "ddi": HostedDataset(
        "isegura/DDICorpus/819b0fa538ed83ab2a8b4f5417bba3c03249b7f3",
        "DDI 2013, by Herrero-Zazo, Segura-Bedmar, Martínez and Declerck. CC BY-NC 4.0: not for commercial use.",
        {"DDICorpus-2013.zip": "87fc63e32ebce20d9841c372e0c594ec72d60882ab5621550ca73c3eaf80ab60"},
    ),
    "universal-propositions": HostedDataset(
        "UniversalPropositions/UP-1.0/b955f2aa8295834fcd0256c131de641116a8443a/UP_English-EWT",
        "Universal Propositions 1.0, by IBM Research, from PropBank and UD English EWT. CDLA-Sharing-1.0.",
        {
            "en_ewt-up-train.conllu": "7be88e3ba470f65277582f05fa596805dd095a23477142a75db7f0f5190d5355",
            "en_ewt-up-dev.conllu": "70588297850e6ce287d220dc1c24f4511268eb7c9000b9aa93ab9d2a56224c6a",
            "en_ewt-up-test.conllu": "f511b4b39cf9525945fbb89660757b401d339d2deee805a36c3b4fc9ea2cd8b7",
        },
    ),
}


def download_dataset(dataset: HostedDataset, output_directory: Path) -> None:
    """Download the files of `dataset` that `output_directory` lacks, and verify the checksums of all of them."""
    for name, expected_checksum in dataset.files.items():
        path = output_directory / name
        if not path.exists():
            _download_file(f"{HOST}/{dataset.repository_path}/{name}", path, expected_checksum)
        elif compute_checksum(path) != expected_checksum:
            raise UserError(f"{path} differs from the published file. Move it elsewhere, then download again.")


def _download_file(url: str, path: Path, expected_checksum: str) -> None:
    with write_atomically(path) as temporary_path:
        try:
            with urlopen(url, timeout=_TIMEOUT_SECONDS) as response, temporary_path.open("wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException) as error:
            raise UserError(f"Cannot download {url}: {error}. Run this on a machine with network access.") from None
        checksum = compute_checksum(temporary_path)
        if checksum != expected_checksum:
            raise UserError(
                f"{url} has the SHA-256 checksum {checksum}, but {expected_checksum} is expected. "
                "The download was discarded; try again."
            )
