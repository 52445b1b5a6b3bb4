import io
import json
import shutil

import pytest
import sentencepiece
import torch
import transformers
from safetensors.torch import load_file

from distsyn.errors import UserError
from distsyn.models.huggingface import loading

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LFS_POINTER = b"version 1\noid sha256:00\nsize 435779157\n"


@pytest.fixture(scope="module")
def intact_directory(tiny_transformer):
    return tiny_transformer("bert")


@pytest.fixture
def model_directory(tmp_path, intact_directory):
    return shutil.copytree(intact_directory, tmp_path / "bert")


def load_model(directory):
    directory = loading.resolve_model_directory(str(directory))
    return loading.load_network(directory, masked_lm=True), loading.load_tokenizer(directory)


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def delete_tokenizer(directory):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (directory / name).unlink()


def write_vocabulary(directory, tokens):
    (directory / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *tokens]))


@pytest.mark.parametrize(
    ("tokens", "tokenizer_config", "expected"),
    [
        (["film", "Film"], None, "Film"),
        (["film", "Film"], {"model_max_length": 512}, "Film"),
        (["film", "Film"], {"do_lower_case": True}, "film"),
        (["film", "[E1]", "<S>"], None, "film"),
        (["film", "URL", *(f"word{index}" for index in range(100))], None, "film"),
    ],
)
def test_casing_follows_tokenizer_config_or_else_the_vocabulary(model_directory, tokens, tokenizer_config, expected):
    delete_tokenizer(model_directory)
    write_vocabulary(model_directory, tokens)
    if tokenizer_config:
        (model_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    assert loading.load_tokenizer(model_directory).tokenize("Film") == [expected]


def test_cased_tokenizer_json_without_tokenizer_config_stays_cased_after_saving(model_directory, tmp_path):
    (model_directory / "tokenizer_config.json").unlink()
    loading.load_tokenizer(model_directory).save_pretrained(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").tokenize("Café")[0].startswith("C")


@pytest.mark.parametrize(
    ("model_type", "file_name"), [("albert", "spiece.model"), ("xlm-roberta", "sentencepiece.bpe.model")]
)
def test_sentencepiece_file_alone_gives_a_cased_tokenizer(tmp_path, model_type, file_name):
    serialized_model = io.BytesIO()
    albert_ids = {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1, "control_symbols": SPECIAL_TOKENS[2:]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The Film was the film of Paris"] * 20),
        model_writer=serialized_model,
        vocab_size=40,
        hard_vocab_limit=False,
        minloglevel=2,
        num_threads=1,
        **(albert_ids if model_type == "albert" else {}),
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / file_name).write_bytes(serialized_model.getvalue())
    assert "".join(loading.load_tokenizer(tmp_path).tokenize("The Film")) == "▁The▁Film"

    (tmp_path / file_name).write_bytes(serialized_model.getvalue()[:100])
    with pytest.raises(UserError, match=f"{file_name} is incomplete"):
        loading.load_tokenizer(tmp_path)


def test_tokenizer_larger_than_the_embedding_is_refused_unless_standalone(model_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    embedding_size = len(tokenizer)
    tokenizer.add_tokens(["zorbinol", "quexamide"])
    tokenizer.save_pretrained(model_directory)
    with pytest.raises(UserError, match=f"{model_directory} .* {embedding_size + 2} tokens.*size={embedding_size}"):
        load_model(model_directory)
    assert len(loading.load_tokenizer(model_directory, standalone=True)) == embedding_size + 2


def test_python_tokenizer_is_refused(model_directory):
    delete_tokenizer(model_directory)
    (model_directory / "vocab.txt").write_text("the 1\notter 1\n")
    (model_directory / "bpe.codes").write_text("t h 5\n")
    tokenizer = transformers.PhobertTokenizer(f"{model_directory}/vocab.txt", f"{model_directory}/bpe.codes")
    tokenizer.save_pretrained(model_directory)
    with pytest.raises(UserError, match=r"PhobertTokenizer.*tokenizer\.json"):
        load_model(model_directory)


@pytest.mark.parametrize("damage", ["truncated", "empty", "lfs_pointer"])
@pytest.mark.parametrize(
    "file_name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors", "pytorch_model.bin"]
)
def test_damaged_file_is_named(model_directory, file_name, damage):
    path = model_directory / file_name
    if file_name == "pytorch_model.bin":
        torch.save(load_file(model_directory / "model.safetensors"), path)
        (model_directory / "model.safetensors").unlink()
    content = path.read_bytes()
    path.write_bytes({"truncated": content[: len(content) // 2], "empty": b"", "lfs_pointer": LFS_POINTER}[damage])
    reason = {"truncated": "damaged", "empty": "empty", "lfs_pointer": "LFS pointer"}[damage]
    with pytest.raises(UserError, match=f"Cannot load .*{path}.*{reason}"):
        load_model(model_directory)


@pytest.mark.parametrize("content", ["[]", "{}"])
@pytest.mark.parametrize("file_name", ["config.json", "tokenizer.json"])
def test_json_file_with_the_wrong_structure_is_named(model_directory, file_name, content):
    (model_directory / file_name).write_text(content)
    with pytest.raises(UserError, match=file_name):
        load_model(model_directory)


@pytest.mark.parametrize("content", [LFS_POINTER, b"", b"\xff\xfe", b"the\nfilm\n"])
def test_damaged_vocabulary_is_named(model_directory, content):
    delete_tokenizer(model_directory)
    (model_directory / "vocab.txt").write_bytes(content)
    with pytest.raises(UserError, match=r"vocab\.txt"):
        load_model(model_directory)


@pytest.mark.parametrize("file_name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_missing_file_is_named(model_directory, file_name):
    (model_directory / file_name).unlink()
    with pytest.raises(UserError, match=file_name):
        load_model(model_directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 30522}, r"word_embeddings.weight has shape \[\d+, 16\] in the weights, but \[30522, 16\]"),
        ({"num_hidden_layers": 1}, "the weights have 2 layers, but config.json has 1"),
        ({"num_hidden_layers": 3}, "lacks weights that its config.json requires"),
        ({"num_attention_heads": 5}, "config.json"),
        ({"hidden_size": "large"}, "config.json"),
        ({"model_type": "unheard-of"}, "config.json"),
    ],
)
def test_config_that_contradicts_the_weights_is_refused(model_directory, changes, message):
    update_config(model_directory, **changes)
    with pytest.raises(UserError, match=message):
        load_model(model_directory)


def test_empty_network_names_an_invalid_config(model_directory):
    update_config(model_directory, num_attention_heads=5)
    with pytest.raises(UserError, match=r"config\.json"):
        loading.build_empty_network(model_directory)


@pytest.mark.parametrize("file_name", ["tokenizer_config.json", "merges.txt", "vocab.json", "spiece.model"])
def test_tokenizer_fingerprint_covers_files_that_the_model_fingerprint_omits(model_directory, file_name):
    model_fingerprint = loading.fingerprint_model(model_directory)
    tokenizer_fingerprint = loading.fingerprint_tokenizer(model_directory)
    (model_directory / file_name).write_text("changed")
    assert loading.fingerprint_model(model_directory) == model_fingerprint
    assert loading.fingerprint_tokenizer(model_directory) != tokenizer_fingerprint
