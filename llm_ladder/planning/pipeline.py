"""Assigns blocks to pipeline stages, as chapters 05 to 07 do."""

from itertools import accumulate, pairwise


def count_stages(pp: int, schedule: str) -> int:
    return 2 * pp if schedule == "interleaved" else pp


def split_blocks(block_count: int, head_cost: float, stage_count: int) -> list[range]:
    """Return each stage's block indices. `head_cost` is the LM head's size, in blocks."""
    # The embedding is as large as the LM head, but is only a lookup.
    fixed_costs = [min(head_cost, 1), *[0] * (stage_count - 2), head_cost]
    counts = [1] * stage_count
    for _ in range(block_count - stage_count):
        cheapest = min(range(stage_count), key=lambda stage: counts[stage] + fixed_costs[stage])
        counts[cheapest] += 1
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]
