"""Config changes that make toy models of common families. tests/sweep covers all families."""

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
PER_LAYER = {"vocab_size_per_layer_input": 389, "hidden_size_per_layer_input": 8}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
ROUTED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}


def create_text_changes(family, **changes):
    return {"text": {"family": family, "num_hidden_layers": 2, **changes}}


FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.1},
    "gemma3_text": MIXED,
    "gemma4_text": MIXED | PER_LAYER | {"global_head_dim": 8},
    "phi": {},  # its head has a bias
    "phi3": {},
    "olmo2": {},
    "olmo3": MIXED,
    "smollm3": {},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 3.0},
    "glm4": {},
    "gpt2": NO_DROPOUT,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "gpt_neox": {},
    "bloom": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS | LATENT | ROUTED,
    "glm4_moe": EXPERTS | ROUTED,
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma3": create_text_changes("gemma3_text", **MIXED)
    | {"vision_config": VISION, "mm_tokens_per_image": 4},
    "mistral3": create_text_changes("mistral") | {"vision_config": VISION | {"head_dim": 8}},
    "qwen3_5": create_text_changes("qwen3_5_text", **LINEAR)
    | {"vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 32}},
}
