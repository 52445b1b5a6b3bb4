"""Finding, downloading and loading Stanza's model files."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from distsyn.errors import UserError
from distsyn.parsers import StanzaConfig
from distsyn.sentence import Document

pytestmark = pytest.mark.slow


@pytest.fixture
def model_directory(tmp_path, stanza_models):
    return shutil.copytree(stanza_models, tmp_path / "models", copy_function=shutil.copyfile)


def add_package(directory, name, **models):
    """Add a variant of the default package to `resources.json`. A value of None removes that processor."""
    resources = json.loads((directory / "resources.json").read_text())
    package = resources["en"]["packages"]["default"] | models
    resources["en"]["packages"][name] = {processor: model for processor, model in package.items() if model}
    for processor, model in models.items():
        if (directory / "en" / processor / f"{model}.pt").exists():
            resources["en"][processor][model] = resources["en"][processor]["combined_charlm"]
    (directory / "resources.json").write_text(json.dumps(resources))


def test_missing_models_are_reported_with_the_download_command(tmp_path, monkeypatch):
    monkeypatch.setattr("stanza.resources.common.DEFAULT_MODEL_DIR", str(tmp_path))
    with pytest.raises(UserError, match="distsyn download stanza:de:default"):
        StanzaConfig(lang="de").fetch(download=False)


@pytest.mark.parametrize("lemma_model", ["identity", None])
def test_package_without_a_lemma_file_is_downloaded_and_parses(tmp_path, model_directory, lemma_model, monkeypatch):
    from stanza.resources import common

    add_package(model_directory, "no_lemmas", lemma=lemma_model)
    shutil.copy(model_directory / "resources.json", model_directory / "resources_test.json")
    download_directory = tmp_path / "downloads"
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=model_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download_index = partial(common.download_resources_json, resources_url=url, resources_version="test")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(common, "DEFAULT_MODEL_DIR", str(download_directory))
        monkeypatch.setattr(common, "download_resources_json", download_index)
        monkeypatch.setattr(common, "download", partial(common.download, model_url=url + "/{lang}/{filename}"))
        config = StanzaConfig(package="no_lemmas")
        try:
            config.fetch(download=True)
        finally:
            server.shutdown()

    assert not (download_directory / "en/lemma").exists()
    (sentence,) = config.build("cpu").parse_documents([Document("", "The dogs barked.")])
    assert sentence.lemmas == sentence.words
    assert sentence.heads == [2, 3, 0, 3]


def test_external_tokenizer_needs_no_file_and_a_parser_is_required(model_directory):
    add_package(model_directory, "external", tokenize="jieba")
    add_package(model_directory, "tagger_only", depparse=None)
    assert StanzaConfig(model=model_directory, package="external").fetch(download=False)
    with pytest.raises(UserError, match="has no depparse model"):
        StanzaConfig(model=model_directory, package="tagger_only").fetch(download=False)


def test_missing_transformer_is_reported_with_the_download_command(model_directory):
    checkpoint = torch.load(model_directory / "en/pos/combined_charlm.pt", weights_only=True)
    checkpoint["config"]["bert_model"] = "example/absent-transformer"
    torch.save(checkpoint, model_directory / "en/pos/combined_transformer.pt")
    add_package(model_directory, "default_accurate", pos="combined_transformer")
    with pytest.raises(UserError, match="distsyn download example/absent-transformer"):
        StanzaConfig(model=model_directory, package="default_accurate").fetch(download=False)


@pytest.mark.parametrize("filename", ["depparse/combined_charlm.pt", "pretrain/conll17.pt"])
def test_truncated_model_file_is_named(model_directory, filename):
    path = model_directory / "en" / filename
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=f"Cannot load .*{filename}") as exception:
        StanzaConfig(model=model_directory).build("cpu")
    assert "memory" not in str(exception.value)


@pytest.mark.parametrize("content", ["{", "[]", '{"en": 3}'])
def test_damaged_resource_index_is_named(tmp_path, content):
    (tmp_path / "resources.json").write_text(content)
    with pytest.raises(UserError, match=r"resources\.json"):
        StanzaConfig(model=tmp_path).fetch(download=False)


class FileCreator:
    """Creates a file when it is unpickled without restriction."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_model_files_are_never_unpickled_without_restriction(tmp_path, model_directory, monkeypatch):
    """This fails if Stanza falls back to `weights_only=False` for any kind of file."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    config = StanzaConfig(model=model_directory)
    marker_path = tmp_path / "unpickled"
    for path in config.read_package().paths:
        original_content = path.read_bytes()
        torch.save({"config": FileCreator(marker_path)}, path)
        with pytest.raises(UserError, match=f"Cannot load {path}") as exception:
            config.build("cpu")
        assert "weights_only=False" not in str(exception.value)
        assert not marker_path.exists()
        path.write_bytes(original_content)
