"""Config values for the families whose sizes constrain each other, by `model_type`.

They also enable the layer types and options that a default config omits.
"""

MIXED_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"]}
QWEN_WINDOWS = MIXED_WINDOWS | {"use_sliding_window": True}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
ATTENTION_IN_LAYER_1 = {"attn_layer_period": 2, "attn_layer_offset": 1}
SHARED_ATTENTION = {"attention_hidden_size": 64, "attention_head_dim": 16, "n_mamba_heads": 2}
SHARED_ATTENTION |= {"num_hidden_layers": 3, "num_key_value_heads": 4, "num_query_groups": 4}
SHARED_ATTENTION |= {"layers_block_type": ["hybrid", "linear_attention", "hybrid"]}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 8}
INDEXER |= {"indexer_budget": 6, "indexer_compress_ratio": 2, "hc_lowrank": 8}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "ngram_vocab_size_base": 50}
NGRAMS |= {"heads_per_ngram": 2, "split_ngram_parts": 2}
ROPE = {"rope_type": "default", "rope_theta": 100.0}
NO_LAYER_INPUTS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}

# Without these values, transformers rejects the family's own default config.
DEFAULT_REPAIRS = {"gemma4_assistant": {"text_config": NO_LAYER_INPUTS}}
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "local_attention_window_len": 5},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere": {"use_qk_norm": True},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "o_groups": 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
    },
    "dots1": MIXED_WINDOWS | {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "emu3": {"vocabulary_map": {"<image>": 388}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "codebook_size": 8},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma2": {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.1},
    "gemma3n_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "intermediate_size": 48},
    "gemma4_assistant": {"text_config": NO_LAYER_INPUTS | {"num_kv_shared_layers": 2}},
    "gemma4_text": {"global_head_dim": 8, "pad_token_id": 0},
    "gemma4_unified_text": {"global_head_dim": 8, "pad_token_id": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite": {"logits_scaling": 0.25},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": ATTENTION_IN_LAYER_1,
    "kolibri1_1": {
        "head_dim": 16,
        "index_layers": [1],
        "index_pool_size": 8,
        "index_compression": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "mlp_only_layers": [0],
    },
    "lara_mini": {"num_hidden_layers": 3},
    "lfm2": CONVOLUTION,
    "lfm2_moe": CONVOLUTION,
    "lfm3": {"num_hidden_layers": 3},
    "llama4_text": {"no_rope_layers": [1, 0]},
    "mamba2": {"head_dim": 16},
    "minimax_m3_vl_text": {
        "layer_types": ["indexed_attention", "full_attention"],
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 2,
    },
    "modernbert-decoder": {"pad_token_id": 0},
    "nemotron_h": {"num_hidden_layers": 4},
    "openai-gpt": {"n_embd": 160},  # The scripts initialize large weights in another way.
    "qwen2": QWEN_WINDOWS | {"tie_word_embeddings": True},
    "qwen2_moe": QWEN_WINDOWS,
    "qwen3": QWEN_WINDOWS,
    "qwen3_moe": {"use_sliding_window": True},
    "qwen4_exp_text": INDEXER | NGRAMS,
    "qwen4_moe_text": INDEXER | NGRAMS,
    "qwen4_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {
        "attn_layers": ["local", "local"],
        "axial_pos_embds": False,
        "local_attn_chunk_length": 64,
    },
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "smollm3": QWEN_WINDOWS | {"no_rope_layers": [1, 0]},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_ATTENTION,
    "zamba2": SHARED_ATTENTION | {"mamba_headdim": 32},
    "zaya": {"num_experts_per_tok": 1},
}

# Options that change how a family must be trained. Each is swept as "FAMILY/VARIANT".
VARIANTS = {
    "bert/encoder": {"is_decoder": False},
    "bert-generation/encoder": {"is_decoder": False},
    "doge/experts": {"is_moe": True},
    "falcon/alibi": {"alibi": True},
    "gemma3_text/bidirectional": {"use_bidirectional_attention": True},
    "gemma4_text/bidirectional": {"use_bidirectional_attention": "all"},
    "gemma4_text/experts": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
    },
    "granitemoehybrid/dense": {"num_local_experts": 0},
    "jamba/dense": {"num_experts": 1},
    "llama/bidirectional": {"is_causal": False},
    "opt/projected": {"word_embed_proj_dim": 16},
}
