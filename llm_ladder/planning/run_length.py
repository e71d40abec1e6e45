"""The batch size and the number of steps of a run, as the scripts derive them."""

import math

from llm_ladder.errors import UsageError
from llm_ladder.planning.flags import Settings
from llm_ladder.planning.hardware import Cluster

DEFAULT_SEQUENCES_PER_RANK = 8
MIN_STEPS_PER_EPOCH = 8  # With less data, the default batch shrinks.
MAX_SEQUENCES_PER_GPU = 2**16
DEFAULT_EVAL_FRACTION = 0.02
MAX_DEFAULT_EVAL_SEQUENCES = 512


def count_training_sequences(sequence_count: int, settings: Settings) -> int:
    """Subtract the sequences that the scripts hold out for validation."""
    if settings.eval_data:
        return sequence_count
    if settings.eval_fraction is not None:
        return sequence_count - math.ceil(round(sequence_count * settings.eval_fraction, 6))
    spare_count = max(sequence_count - (settings.global_batch_size or 1), 0)
    default_count = math.ceil(sequence_count * DEFAULT_EVAL_FRACTION)
    return sequence_count - min(default_count, MAX_DEFAULT_EVAL_SEQUENCES, spare_count)


def choose_batch_size(settings: Settings, cluster: Cluster, sequence_count: int | None) -> int:
    """Return --global-batch-size, or else 8 sequences for each GPU or each group of --cp GPUs."""
    if settings.global_batch_size:
        batch_size = settings.global_batch_size
    else:
        group_count = max(cluster.world_size // settings.cp, 1)
        min_batch_size = (settings.micro_batch_size or 1) * group_count
        batch_size = math.lcm(DEFAULT_SEQUENCES_PER_RANK * group_count, min_batch_size)
        if sequence_count is not None:
            training_count = count_training_sequences(sequence_count, settings)
            multiple = max(training_count // MIN_STEPS_PER_EPOCH // min_batch_size, 1)
            batch_size = min(batch_size, multiple * min_batch_size)
    if batch_size > MAX_SEQUENCES_PER_GPU * cluster.world_size:
        raise UsageError(
            f"a step of {batch_size:,} sequences has over {MAX_SEQUENCES_PER_GPU:,} for each GPU. "
            "The batch sizes count sequences, not tokens."
        )
    return batch_size


def count_steps(settings: Settings, sequence_count: int | None) -> int | None:
    """Return the steps that a new run takes, or None if they depend on data of unknown size."""
    step_count = settings.max_steps
    if sequence_count is not None:
        training_count = count_training_sequences(sequence_count, settings)
        batch_size = settings.global_batch_size
        if training_count < batch_size:
            raise UsageError(
                f"--data has {training_count} training sequences, fewer than one batch of "
                f"{batch_size}. Add data, or lower --global-batch-size or --seq-len."
            )
        step_count = step_count or math.ceil((settings.epochs or 1) * training_count / batch_size)
    if step_count is None:
        return None
    return min(step_count, settings.stop_at_step or step_count)
