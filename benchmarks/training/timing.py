"""Times the same batches under distsyn's trainer and under Hugging Face's Trainer."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PrinterCallback, TrainerCallback, TrainingArguments
from transformers import Trainer as StockTrainer

from distsyn.distributed.context import join_process_group
from distsyn.train.config import TrainConfig
from distsyn.train.throughput import compute_training_metrics, read_synchronized_clock
from distsyn.train.trainer import Trainer, TrainingDataset

LR = 3e-5


class _FixedBatches:
    """A dataset that gives the trainer a prescribed batch at each step."""

    def __init__(self, dataset: TrainingDataset, batches: Sequence[Sequence[int]]) -> None:
        self.dataset = dataset
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches) * len(self.batches[0])

    def build_batch(self, indices: Sequence[int], seed: tuple[int, ...]) -> Any:
        return self.dataset.build_batch(self.batches[seed[-1] % len(self.batches)][: len(indices)], seed)


def time_distsyn(
    model: nn.Module,
    dataset: TrainingDataset,
    batches: Sequence[Sequence[int]],
    warmup_step_count: int = 1,
    **train_options: Any,
) -> float:
    """Return the seconds that distsyn's trainer takes for the batches after the warm-up, collation included.

    Args:
        model: The model to train.
        dataset: Collates the batches.
        batches: The example indices of each step.
        warmup_step_count: How many of the first steps are not timed.
        train_options: Fields of `TrainConfig`.
    """
    config = TrainConfig(max_steps=len(batches), batch_size=len(batches[0]), **{"lr": LR} | train_options)
    with join_process_group("auto") as distributed, tempfile.TemporaryDirectory() as run_directory:
        device = distributed.device
        trainer = Trainer(model, _FixedBatches(dataset, batches), config, 0, Path(run_directory), distributed)
        with closing(trainer):
            warmup_start_time = read_synchronized_clock(device)
            for _ in range(warmup_step_count):
                trainer.train_step()
            trainer.meter.collect_totals({})
            trainer.meter.restart_clock()
            start_time = read_synchronized_clock(device)
            for _ in batches[warmup_step_count:]:
                trainer.train_step()
            seconds = read_synchronized_clock(device) - start_time
            metrics = compute_training_metrics(trainer.meter.collect_totals({}))
    utilization = f"{metrics['mfu']:.1%} MFU" if "mfu" in metrics else f"{metrics['peak_arithmetic_share']:.0%} of peak"
    print(f"  distsyn: {utilization}, {metrics['memory_gb']:.1f} GB, {start_time - warmup_start_time:.0f} s of warm-up")
    return seconds


def time_stock_trainer(
    model: nn.Module,
    batches: Sequence[dict[str, Any]],
    dtype: torch.dtype,
    device: torch.device,
    warmup_step_count: int = 1,
    **training_arguments: Any,
) -> float:
    """Return the seconds that Trainer takes for the batches after the warm-up.

    Collation is not timed, which favours Trainer. It uses the same mixed precision and fused AdamW as distsyn.
    """
    timestamps = []

    class TimingCallback(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (warmup_step_count, len(batches)):
                timestamps.append(read_synchronized_clock(device))

    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            max_steps=len(batches),
            per_device_train_batch_size=1,  # Each item is a collated batch.
            train_sampling_strategy="sequential",
            weight_decay=0.01,
            optim="adamw_torch_fused",
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=device.type == "cuda",
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"learning_rate": LR} | training_arguments,
        )
        trainer = StockTrainer(model, arguments, lambda items: items[0], list(batches), callbacks=[TimingCallback()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return timestamps[1] - timestamps[0]
