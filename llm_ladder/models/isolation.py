"""Decides, by the chapters' rule, whether a model keeps the examples of a sequence separate."""

from transformers import PreTrainedConfig

from llm_ladder.models.loading import get_model_class

# These have attention code of their own, but build its mask from position_ids.
MASK_PACKING_FAMILIES = {
    "biogpt",
    "doge",
    "falcon",
    "gemma3",
    "git",
    "got_ocr2",
    "gpt_neo",
    "gpt_neox_japanese",
    "mllama",
    "stablelm",
    "whisper",
    "xglm",
}
ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}


def supports_packing(config: PreTrainedConfig, seq_len: int) -> bool:
    text_config = config.get_text_config()
    # Above its original length, LongRoPE changes the frequencies of all examples in a pass.
    rope = getattr(text_config, "rope_parameters", None) or {}
    if "long_factor" in rope and seq_len > rope["original_max_position_embeddings"]:
        return False
    # Convolutions and recurrent layers carry one example into the next.
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    if layer_types - ATTENTION_LAYER_TYPES:
        return False
    model_class = get_model_class(config)._model_mapping[type(config)]
    uses_attention_interface = model_class.is_backend_compatible()
    is_pluggable = uses_attention_interface and model_class._supports_flash_attn
    return is_pluggable or config.model_type in MASK_PACKING_FAMILIES
