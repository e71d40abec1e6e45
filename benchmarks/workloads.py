"""The runs that are timed for GPUs, by the host-time suite and by gpu_report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from benchmarks import models
from benchmarks.inputs import write_sequences
from benchmarks.models import Config, write_model
from benchmarks.processes import Command
from benchmarks.scripts import LONG_RUN_FLAGS

LORA_RANK = 16


@dataclass(frozen=True)
class Workload:
    """The flags that define a run. Those that only change its speed keep their defaults."""

    model_name: str
    config: Config
    task: Literal["pretraining", "SFT", "LoRA"]
    batch_size: int  # the sequences of a step, for each rank
    seq_len: int
    is_packed: bool = False
    rank_count: int = 1

    def __str__(self) -> str:
        ranks = f", {self.rank_count} ranks" if self.rank_count > 1 else ""
        return f"{self.model_name} {self.task}, {self.batch_size}x{self.seq_len}{ranks}"

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.rank_count

    @property
    def step_tokens(self) -> int:
        return self.global_batch_size * self.seq_len

    def write_model(self, directory: Path) -> Path:
        """The stored dtype is the one that the run loads, which saves a cast on the host."""
        dtype = torch.bfloat16 if self.task == "LoRA" else torch.float32
        sizes = [self.config[key] for key in ("num_hidden_layers", "vocab_size")]
        path = directory / "-".join(map(str, [self.model_name, *sizes, dtype.itemsize]))
        return path if path.exists() else write_model(self.config, path, dtype)

    def write_data(self, directory: Path, step_count: int) -> Path:
        count = self.global_batch_size * (step_count + 2)
        arguments = count, self.config["vocab_size"], self.seq_len, self.is_packed
        path = directory / f"{'-'.join(map(str, arguments))}.jsonl"
        return path if path.exists() else write_sequences(path, *arguments)

    def get_shape_flags(self, directory: Path) -> Command:
        """Return the flags that the planner needs."""
        flags = ["--model", self.write_model(directory), "--seq-len", self.seq_len]
        flags += ["--global-batch-size", self.global_batch_size]
        return [*flags, "--lora-rank", LORA_RANK] if self.task == "LoRA" else flags

    def get_flags(self, directory: Path, step_count: int) -> Command:
        """Write the model and the data for `step_count` steps, and return all flags but --out."""
        data_flags = ["--data", self.write_data(directory, step_count), "--eval-fraction", 0]
        return [*self.get_shape_flags(directory), *data_flags, *LONG_RUN_FLAGS]


SMALL = Workload("135M", models.SMOLLM2_135M, "pretraining", 32, 1024)
MEDIUM = Workload("1B", models.LLAMA_1B, "pretraining", 16, 2048)
LARGE = Workload("8B", models.LLAMA_8B, "pretraining", 4, 4096)
