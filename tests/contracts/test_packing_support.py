"""`ladder prepare` packs examples for exactly the models for which chapter 01 accepts that."""

import json
from types import SimpleNamespace

import pytest
from support.harness import SINGLE, import_chapter, only_if_all
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from llm_ladder.models.isolation import MASK_PACKING_FAMILIES, supports_packing

LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 64,
    "long_factor": [2.0] * 64,
}
CASES = [
    ("llama", {}, True),
    ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 64}}, True),
    ("llama", {"rope_parameters": LONGROPE}, False),
    ("gemma2", {}, True),
    ("falcon", {}, True),
    ("bloom", {}, False),
    ("qwen3_5", {}, False),
]


@pytest.fixture(scope="module")
def chapter():
    return import_chapter(SINGLE.chapter)


def is_packing_accepted(chapter, directory, seq_len):
    job = SimpleNamespace(model_directory=directory, args=SimpleNamespace(semantics=3))
    chapter.load_config(job)
    return bool(job.can_pack) and seq_len <= job.rope_limit


@pytest.mark.parametrize(("family", "changes", "expected"), CASES)
def test_prepare_and_chapter_agree_on_packing(family, changes, expected, chapter, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family} | changes))
    assert supports_packing(AutoConfig.from_pretrained(tmp_path), 64) == expected
    assert is_packing_accepted(chapter, tmp_path, 64) == expected
    assert chapter.MASK_PACKING_FAMILIES == MASK_PACKING_FAMILIES


@only_if_all
def test_prepare_and_chapter_agree_on_every_family(chapter, tmp_path):
    compared_count = 0
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
        try:
            expected = is_packing_accepted(chapter, tmp_path, 64)
        except chapter.UsageError:  # The chapter does not train this family at all.
            continue
        assert supports_packing(AutoConfig.from_pretrained(tmp_path), 64) == expected, family
        compared_count += 1
    assert compared_count > 100
