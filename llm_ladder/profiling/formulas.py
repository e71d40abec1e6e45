"""The communication volume that a rank should have in a step. This module reads no trace."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from llm_ladder.errors import translate_errors
from llm_ladder.planning.pipeline import count_stages, split_blocks


class ExpectedVolume(NamedTuple):
    call_count: int | None  # None if torch decides, as for DDP's buckets
    sent_bytes: float
    formula: str


class ParameterGroup(NamedTuple):
    """The parameters that FSDP gathers in one call."""

    parameter_count: int  # in one rank's tensor-parallel slice
    gather_count: int  # for each reduce-scatter


class ProfiledLaunch(NamedTuple):
    """The launch that wrote the traces."""

    settings: dict[str, Any]
    model: Any  # on the meta device
    blocks: list[Any]  # including those of a vision tower


def read_profiled_launch(run_directory: Path) -> ProfiledLaunch | None:
    """Return None if that launch saved no checkpoint, or if later ones have replaced it."""
    for path in sorted(run_directory.glob("checkpoints/step-*/run.json"), reverse=True):
        with translate_errors(f"cannot read {path}"):
            settings = json.loads(path.read_bytes())["settings"]
        if settings.get("profile"):
            from llm_ladder.models.config import load_config
            from llm_ladder.models.loading import create_meta_model, get_blocks

            model = create_meta_model(load_config(path.parent / "model"))
            return ProfiledLaunch(settings, model, get_blocks(model))
    return None


def format_count(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith('ch') else 's'}"


class VolumeFormulas:
    """For one rank. In a ring of n ranks, each sends (n-1)/n of a gathered or scattered tensor."""

    def __init__(self, launch: ProfiledLaunch, rank: int, world_size: int) -> None:
        self.settings = settings = launch.settings
        self.model = launch.model
        self.world_size = world_size
        self.pp = settings.get("pp", 1)
        self.tp = settings.get("tp", 1)
        self.replica_count = settings.get("replicas", 1)
        self.shard_count = max(world_size // (self.pp * self.tp * self.replica_count), 1)
        self.item_size = 4 if settings["precision"] == "fp32" else 2
        self.hidden_size: int = self.model.config.get_text_config().hidden_size
        self.is_tied = bool(self.model.all_tied_weights_keys)

        dp_size = max(world_size // (self.pp * self.tp * settings.get("cp", 1)), 1)
        sequence_count = math.ceil(settings["global_batch_size"] / dp_size)
        micro_batch_size = settings["micro_batch_size"]
        # A pipeline with too few micro-batches is padded with empty ones.
        self.micro_batch_count = max(math.ceil(sequence_count / micro_batch_size), self.pp)
        self.token_count = micro_batch_size * settings["seq_len"]

        decoder_modules = set(self.model.get_decoder().modules())
        self.all_blocks = launch.blocks
        self.blocks = [block for block in launch.blocks if block in decoder_modules]
        self.stages = self.get_local_stages(rank)
        self.has_first_stage = self.stages[0].start == 0
        self.has_last_stage = self.stages[-1].stop == len(self.blocks)

    def get_local_stages(self, rank: int) -> list[range]:
        """Return the block indices of each pipeline stage on `rank`."""
        if self.pp == 1:
            return [range(len(self.blocks))]
        head_size = self.model.get_output_embeddings().weight.numel()
        block_size = sum(weight.numel() for weight in self.blocks[0].parameters())
        stage_count = count_stages(self.pp, self.settings["schedule"])
        stages = split_blocks(len(self.blocks), head_size / block_size, stage_count)
        pp_rank = rank * self.pp // self.world_size
        return stages[pp_rank :: self.pp]

    def evaluate(self) -> dict[str, ExpectedVolume]:
        if "replicas" not in self.settings:  # Chapters 01 to 03 do not have this flag.
            return self.evaluate_ddp()
        return self.evaluate_fsdp() | self.evaluate_tp() | self.evaluate_pipeline()

    def evaluate_ddp(self) -> dict[str, ExpectedVolume]:
        size = self.world_size
        if size == 1:
            return {}
        count = self.model.num_parameters()
        formula = f"2 x {count:,} parameters x 4 bytes x {size - 1}/{size}"
        return {"DDP all-reduce": ExpectedVolume(None, 8 * count * (size - 1) / size, formula)}

    def count_local_parameters(self, *modules: Any) -> int:
        """Count the parameters in this rank's tensor-parallel slice of `modules`."""
        weights = [weight for module in modules for weight in module.parameters()]
        return sum(weight.numel() // (self.tp if weight.ndim > 1 else 1) for weight in weights)

    def get_parameter_groups(self) -> list[ParameterGroup]:
        count = self.count_local_parameters
        embedding_size = count(self.model.get_input_embeddings())
        root_size = count(self.model) - count(*self.all_blocks)  # the LM head and the final norm
        if not self.is_tied:
            root_size -= embedding_size
        if self.pp > 1:  # A stage stays gathered for the whole step.
            sizes = [count(self.blocks[index]) for stage in self.stages for index in stage]
            if self.has_first_stage:
                sizes.append(embedding_size)
            if self.has_last_stage:
                sizes.append(root_size)
            return [ParameterGroup(size, 1) for size in sizes]
        groups = [ParameterGroup(count(block), 2) for block in self.blocks]
        if not self.is_tied:
            groups.append(ParameterGroup(embedding_size, 2))
        # The root stays gathered from the forward pass to the backward pass.
        return [*groups, ParameterGroup(root_size, 1)]

    def evaluate_fsdp(self) -> dict[str, ExpectedVolume]:
        groups = self.get_parameter_groups()
        gathered_once = sum(group.parameter_count for group in groups if group.gather_count == 1)
        gathered_twice = sum(group.parameter_count for group in groups if group.gather_count == 2)
        total = gathered_once + gathered_twice
        round_count = self.micro_batch_count if self.pp == 1 else 1
        prefix = f"{format_count(round_count, 'micro-batch')} x " if self.pp == 1 else ""
        volumes = {}
        if (size := self.shard_count) > 1:
            gathered = f"{gathered_once:,}"
            if gathered_twice:
                gathered = f"(2 x {gathered_twice:,} + {gathered})"
            volumes["FSDP all-gather"] = ExpectedVolume(
                round_count * sum(group.gather_count for group in groups),
                round_count * (total + gathered_twice) * self.item_size * (size - 1) / size,
                f"{prefix}{gathered} parameters x {self.item_size} bytes x {size - 1}/{size}",
            )
            volumes["FSDP reduce-scatter"] = ExpectedVolume(
                round_count * len(groups),
                round_count * total * 4 * (size - 1) / size,
                f"{prefix}{total:,} parameters x 4 bytes x {size - 1}/{size}",
            )
        if (size := self.replica_count) > 1:
            if not self.settings.get("cpu_offload"):  # The replicas then synchronize once a step.
                round_count = 1
                prefix = ""
            shard_size = total // self.shard_count
            volumes["HSDP all-reduce"] = ExpectedVolume(
                round_count * len(groups),
                round_count * 8 * total / self.shard_count * (size - 1) / size,
                f"{prefix}2 x {shard_size:,} parameters x 4 bytes x {size - 1}/{size}",
            )
        return volumes

    def evaluate_activation_calls(
        self, count: int, count_formula: str, group_size: int | None = None
    ) -> ExpectedVolume:
        """For `count` ring passes or sends of the hidden states in each micro-batch."""
        call_count = count * self.micro_batch_count
        sent_bytes: float = call_count * self.token_count * self.hidden_size * self.item_size
        formula = (
            f"{format_count(self.micro_batch_count, 'micro-batch')} x {count_formula} x "
            f"{self.token_count:,} tokens x {self.hidden_size:,} x {self.item_size} bytes"
        )
        if group_size:
            sent_bytes *= (group_size - 1) / group_size
            formula += f" x {group_size - 1}/{group_size}"
        return ExpectedVolume(call_count, sent_bytes, formula)

    def evaluate_tp(self) -> dict[str, ExpectedVolume]:
        if self.tp == 1:
            return {}
        block_count = sum(map(len, self.stages))
        blocks = format_count(block_count, "block")
        # Attention and the MLP each gather and scatter once in each pass. Recomputation stops
        # before the MLP's reduce-scatter, whose result the backward pass does not need.
        gather_count = 6 if self.settings["recompute"] else 4
        scatter_count = 5 if self.settings["recompute"] else 4
        boundary_count = 2 * len(self.stages)  # a stage's output, and its input's gradient
        volumes = {
            "TP all-gather": self.evaluate_activation_calls(
                gather_count * block_count + boundary_count,
                f"({gather_count} x {blocks} + {boundary_count})",
                self.tp,
            ),
            "TP reduce-scatter": self.evaluate_activation_calls(
                scatter_count * block_count, f"{scatter_count} x {blocks}", self.tp
            ),
        }
        # These are the embedding's output, and the gradient of the LM head's input.
        if count := self.has_first_stage + self.has_last_stage:
            volume = self.evaluate_activation_calls(2 * count, f"2 x {count}", self.tp)
            # The loss and the norms add calls that are small.
            volumes["TP all-reduce"] = volume._replace(call_count=None)
        return volumes

    def evaluate_pipeline(self) -> dict[str, ExpectedVolume]:
        if self.pp == 1:
            return {}
        send_count = 2 * len(self.stages) - self.has_first_stage - self.has_last_stage
        volume = self.evaluate_activation_calls(send_count, format_count(send_count, "send"))
        if self.is_tied and (self.has_first_stage or self.has_last_stage):
            # The two copies of the tied weight exchange their gradients.
            embedding_size = self.count_local_parameters(self.model.get_input_embeddings())
            shard_size = embedding_size // self.shard_count
            volume = ExpectedVolume(
                send_count * self.micro_batch_count + 1,
                volume.sent_bytes + 4 * shard_size,
                f"{volume.formula} + {shard_size:,} tied x 4 bytes",
            )
        return {"pipeline send": volume}
