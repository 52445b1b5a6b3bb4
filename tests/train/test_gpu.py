"""Training on one GPU through NCCL and DeepSpeed. These tests need no Ray, Stanza, network or dataset."""

import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from distsyn.data.batch import move_to_device
from tests.support import PROJECT_ROOT, TINY_BILM
from tests.synthetic import build_relation_dataset
from tests.train.gpu_scenarios import SCENARIOS

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_loss_and_gradients_match_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    dataset = build_relation_dataset(8, lstm_size=16, hidden_size=96, num_hidden_layers=2, intermediate_size=64)
    model = dataset.model.eval()
    model.encoder.lstm.train()  # cuDNN has a backward pass only in training mode.
    outputs_by_device = {}
    for device_type in ("cpu", "cuda"):
        device = torch.device(device_type)
        loss = model.to(device)(move_to_device(dataset.build_batch(range(8)), device))
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        outputs_by_device[device_type] = [tensor.cpu() for tensor in (loss, *gradients)]
    assert_close(outputs_by_device["cuda"], outputs_by_device["cpu"], atol=1e-3, rtol=1e-3)


@pytest.fixture(scope="module")
def scenario_directory(tmp_path_factory, pretrain, finetune, relations, text_file):
    directory = tmp_path_factory.mktemp("gpu")
    commands = {
        "bert": [*pretrain, "model.compile=false", "device=cuda"],
        "bilm": ["pretrain", "pretrain/bilm_tiny", f"data.train={text_file}", *TINY_BILM, "device=cuda"],
        "dse": [*finetune, f"data.train={relations['dev']}", f"data.dev={relations['train']}", "device=cuda"],
    }
    command = [sys.executable, "-m", "tests.train.gpu_scenarios", directory, json.dumps(commands)]
    with (directory / "stderr.log").open("w") as stderr_file:
        subprocess.run(command, cwd=PROJECT_ROOT, stderr=stderr_file, timeout=300)
    return directory


@pytest.mark.parametrize("scenario_name", SCENARIOS)
def test_scenario_passes(scenario_directory, scenario_name):
    result_path = scenario_directory / f"{scenario_name}.txt"
    stderr_tail = (scenario_directory / "stderr.log").read_text()[-1500:]
    assert result_path.exists(), f"The process exited before this scenario finished:\n{stderr_tail}"
    if failure := result_path.read_text():
        pytest.fail(failure, pytrace=False)
