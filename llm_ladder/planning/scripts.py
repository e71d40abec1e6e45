"""Selects the chapter, and the extras applied to it, that have a run's flags."""

from typing import NamedTuple

from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.errors import UsageError
from llm_ladder.patches import TESTED_COMBINATIONS
from llm_ladder.planning.flags import DEFAULTS, FLAG_OPTIONS, LAYOUT_FLAGS, Settings, format_flag
from llm_ladder.planning.hardware import Cluster

FSDP_CHAPTER = 4  # the first chapter that shards the weights, and the one that extras patch
LAST_CHAPTER = len(CHAPTER_NAMES)
DEFAULT_LORA_RANK = 16


class Script(NamedTuple):
    chapter: int
    extras: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The name that `ladder copy` takes."""
        if self.extras == ("fp8",) and self.chapter == FSDP_CHAPTER:
            return "fp8-04"
        return "+".join(self.extras) or CHAPTER_NAMES[self.chapter - 1]


def get_extras(settings: Settings) -> tuple[str, ...]:
    """Return the extras that the given flags ask for."""
    extras = []
    if settings.quantize:
        extras.append("qlora")
    elif settings.given & {"lora_rank", "lora_alpha"}:
        extras.append("lora")
    if "cp" in settings.given:
        extras.append("long-context")
    if settings.given & {"ep", "balance_weight", "bias_rate"}:
        extras.append("moe")
    if settings.uses_fp8:
        extras.append("fp8")
    if len(extras) > 1 and "+".join(extras) not in TESTED_COMBINATIONS:
        raise UsageError(
            f"no script combines the extras {' and '.join(extras)}. Only --lora-rank combines, "
            "with either --cp or --precision fp8."
        )
    return tuple(extras)


def get_candidate_chapters(
    extras: tuple[str, ...], cluster: Cluster, is_sharded: bool
) -> list[int]:
    if extras:
        return [FSDP_CHAPTER, LAST_CHAPTER] if extras == ("fp8",) else [FSDP_CHAPTER]
    if is_sharded:
        return list(range(FSDP_CHAPTER, LAST_CHAPTER + 1))
    if cluster.node_count > 1:
        return [3]
    return [2, 3] if cluster.world_size > 1 else [1, 2, 3]


def select_script(
    settings: Settings, cluster: Cluster, is_sharded: bool, requested_chapter: int | None
) -> Script:
    """Return the requested chapter, or else the earliest that has the layout and the flags."""
    extras = get_extras(settings)
    if extras and not is_sharded:
        raise UsageError(f"the {'+'.join(extras)} extra needs FSDP.")
    chapters = get_candidate_chapters(extras, cluster, is_sharded)
    if requested_chapter and requested_chapter not in chapters:
        subject = f"the {'+'.join(extras)} extra" if extras else "this cluster and layout"
        raise UsageError(
            f"chapter {requested_chapter:02} does not support {subject}. "
            f"Use --chapter {chapters[0]}, or leave out --chapter."
        )
    # A layout flag that is given with its default value is left out of the command.
    names = [name for name in LAYOUT_FLAGS if getattr(settings, name) != getattr(DEFAULTS, name)]
    names += sorted(settings.given.difference(LAYOUT_FLAGS))
    first_chapters = {name: FLAG_OPTIONS[name]["chapter"] or 1 for name in names}
    for chapter in [requested_chapter] if requested_chapter else chapters:
        missing_names = [name for name, first in first_chapters.items() if first > chapter]
        if not missing_names:
            return Script(chapter, extras)
    missing_flag = format_flag(missing_names[0])
    if extras:
        raise UsageError(
            f"{Script(chapter, extras).name} patches chapter {chapter:02}, which has no "
            f"{missing_flag}. Leave that out."
        )
    raise UsageError(f"chapter {chapter:02} has no {missing_flag}. Use a later chapter.")
