"""Run by test_gpu.py in one subprocess: DeepSpeed and the process group are tied to one device type per process."""

import json
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from distsyn.data.batch import move_to_device
from distsyn.distributed.context import DistributedContext, join_process_group
from distsyn.train import gradient_reducer
from distsyn.train.flops import get_published_peak_flops
from distsyn.train.throughput import ThroughputMeter, compute_training_metrics
from tests.support import run_cli
from tests.train.helpers import (
    FEATURE_COUNT,
    RegressionDataset,
    RegressionModel,
    compute_step_gradients,
    create_trainer,
    read_checkpoint_weights,
    read_metrics,
    read_results,
)


def check_step_does_not_synchronize(directory, commands):
    cases = [{"precision": "auto"}, {"precision": "fp16"}, {"optimizer": "muon", "micro_batch_size": 20}]
    for config_fields in cases:
        with create_trainer(directory, RegressionModel(), device="cuda", **config_fields) as trainer:
            trainer.train_step()
            assert trainer.loader.get_batch(1, trainer.micro_batch_size).micro_batches[0].batch.features.is_pinned()
            torch.cuda.set_sync_debug_mode("error")
            try:
                trainer.train_step()
            finally:
                torch.cuda.set_sync_debug_mode("default")


def check_weights_match_torch_adamw(directory, commands):
    reference_model = RegressionModel().cuda()
    optimizer = torch.optim.AdamW(reference_model.parameters(), weight_decay=0)
    with create_trainer(directory, RegressionModel(), device="cuda", weight_decay=0, warmup=0, stable=0.9) as trainer:
        for step in range(3):
            ((batch, _),) = trainer.loader.get_batch(step, 64).micro_batches
            optimizer.zero_grad()
            loss = reference_model(move_to_device(batch, torch.device("cuda"))) / batch.targets
            loss.backward()
            nn.utils.clip_grad_norm_(reference_model.parameters(), 1.0)
            optimizer.step()
            trainer.train_step()
    assert_close(trainer.model.state_dict(), reference_model.state_dict())


def check_accumulation_with_cuda_graph(directory, commands):
    options = {"device": "cuda", "micro_batch_size": 16}
    expected = compute_step_gradients(directory, RegressionModel(), **options)
    model = RegressionModel().cuda()
    model.layers = torch.cuda.make_graphed_callables(model.layers, (torch.zeros(16, FEATURE_COUNT, device="cuda"),))
    assert_close(compute_step_gradients(directory, model, **options), expected, atol=1e-5, rtol=1e-4)


def check_nccl_reduction_and_gloo_host_group(directory, commands):
    """One rank's sum is its own gradient, rounded to bf16."""
    model = RegressionModel().cuda()
    batch = move_to_device(RegressionDataset().build_batch(list(range(1, 17)), ()), torch.device("cuda"))
    gradients = torch.autograd.grad(model(batch), list(model.parameters()), materialize_grads=True)
    model.layers = torch.cuda.make_graphed_callables(model.layers, (batch.features.clone(),))
    with join_process_group("cuda") as distributed, pytest.MonkeyPatch.context() as patch:
        patch.setattr(gradient_reducer, "BUCKET_ELEMENT_COUNT", 1100)
        reducer = gradient_reducer.GradientReducer(list(model.parameters()), torch.bfloat16, distributed)
        loss = model(batch)
        with reducer.overlap_with_backward():
            loss.backward()
        reducer.finish_reduction()
        assert torch.distributed.get_backend() == "nccl"
        assert torch.distributed.group.WORLD.bound_device_id == distributed.device
        assert torch.distributed.get_backend(distributed.host_group) == "gloo"
        # The code path of several ranks, on a group of one.
        host_context = DistributedContext(distributed.device, 0, 2, distributed.host_group)
        assert host_context.all_reduce_sum_or_stop(3) == [3]
        assert host_context.run_on_main_rank(lambda: "result") == "result"
        torch.distributed.barrier(group=distributed.host_group)
    assert_close([parameter.grad for parameter in model.parameters()], list(gradients), atol=1e-5, rtol=2**-7)


def check_step_time_is_measured_with_cuda_events(directory, commands):
    device = torch.device("cuda", 0)
    meter = ThroughputMeter(DistributedContext(device, rank=0, world_size=2), torch.bfloat16)
    with meter.time_local_compute():
        loss = torch.ones((), device=device)
        time.sleep(0.05)
    meter.record_step(loss, loss, flops=1, targets=1, tokens=1, waiting=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DistributedContext, "all_gather_object", lambda context, value: [value])
        assert 0.04 < compute_training_metrics(meter.collect_totals({}))["rank_step_seconds/0"] < 5


def check_out_of_memory_is_retried(directory, commands):
    expected = compute_step_gradients(directory, RegressionModel(), device="cuda")
    torch.cuda.empty_cache()
    bytes_per_example = torch.cuda.mem_get_info()[0] // 25
    micro_batch_sizes = []

    def allocate_activations(model, inputs):
        micro_batch_sizes.append(inputs[0].targets)
        torch.empty(bytes_per_example * inputs[0].targets, dtype=torch.uint8, device="cuda")

    model = RegressionModel()
    model.register_forward_pre_hook(allocate_activations)
    assert_close(compute_step_gradients(directory, model, device="cuda"), expected, atol=1e-5, rtol=1e-4)
    assert micro_batch_sizes == [64, 32, 22, 22, 20]
    torch.cuda.empty_cache()


def check_profiler_trace_and_mfu(directory, commands):
    with create_trainer(directory, RegressionModel(), device="cuda", profile_steps=2) as trainer:
        trainer.run_training(lambda: {"loss": 1.0}, "loss")
    if get_published_peak_flops(torch.cuda.get_device_name(), torch.float32):
        assert all(0 < record["mfu"] < 1 for record in read_metrics(directory))
    (trace_path,) = directory.glob("tensorboard/rank-0.*.trace.json")
    assert any(event.get("cat") == "kernel" for event in json.loads(trace_path.read_text())["traceEvents"])


def check_pretraining_learns_and_resumes_in_every_precision(directory, commands):
    for precision, optimizer in (("auto", "muon"), ("fp16", "adamw"), ("fp32", "adamw")):
        run_directory = directory / precision
        command = [*commands["bert"], f"train.precision={precision}", f"train.optimizer={optimizer}"]
        command += ["train.max_steps=60", "train.save_every_steps=59", "train.lr=0.02", "--out", run_directory]
        assert run_cli(*command) == 0
        assert read_results(run_directory)["dev"]["loss"] < 3.5
        expected_weights = read_checkpoint_weights(run_directory, 60)
        (run_directory / "results.json").unlink()
        (run_directory / "checkpoints/step-00000060/state.json").unlink()
        assert run_cli(*command) == 0
        assert "Resuming from step 59" in (run_directory / "train.log").read_text()
        assert_close(read_checkpoint_weights(run_directory, 60), expected_weights, atol=1e-3, rtol=0)


def assert_lstm_weights_change(run_directory, step):
    previous_weights = read_checkpoint_weights(run_directory, step - 1)
    current_weights = read_checkpoint_weights(run_directory, step)
    assert not any(
        torch.equal(previous_weights[name], current_weights[name]) for name in current_weights if "lstm" in name
    )


def check_finetuning_learns_in_every_precision(directory, commands):
    for precision in ("auto", "fp16", "fp32"):
        overrides = [f"train.precision={precision}", "train.max_steps=60", "train.save_every_steps=59", "train.lr=0.03"]
        assert run_cli(*commands["dse"], *overrides, "--out", directory / precision) == 0
        assert read_results(directory / precision)["test"]["f1"] > 0.6
        assert_lstm_weights_change(directory / precision, 60)


def check_zero_updates_lstm_weights_like_stage_0(directory, commands):
    """cuDNN copies an LSTM's weights into its own buffer, which must not detach them from ZeRO's flat buffer."""
    overrides = ["train.max_steps=3", "train.save_every_steps=1", "train.keep_checkpoints=3", "train.lr=0.01"]
    for case, command in {"dse": [*commands["dse"], "encoder.dropout=0"], "bilm": commands["bilm"]}.items():
        for zero_stage in (0, 1, 2):
            run_directory = directory / f"{case}-{zero_stage}"
            assert run_cli(*command, *overrides, f"train.zero_stage={zero_stage}", "--out", run_directory) == 0
            assert_lstm_weights_change(run_directory, 3)
            expected_weights = read_checkpoint_weights(directory / f"{case}-0", 3)
            assert_close(read_checkpoint_weights(run_directory, 3), expected_weights, atol=1e-3, rtol=0)


SCENARIOS = {name: function for name, function in globals().items() if name.startswith("check_")}


def run_scenarios(directory, commands):
    """Write each scenario's traceback, or an empty file if it passed."""
    torch.backends.cudnn.allow_tf32 = False
    for name, scenario in SCENARIOS.items():
        (directory / name).mkdir()
        start_time = time.monotonic()
        failure = ""
        try:
            scenario(directory / name, commands)
        except Exception:
            failure = traceback.format_exc()
        (directory / f"{name}.txt").write_text(failure)
        print(f"{name}: {time.monotonic() - start_time:.1f} s", flush=True)


if __name__ == "__main__":
    run_scenarios(Path(sys.argv[1]), json.loads(sys.argv[2]))
