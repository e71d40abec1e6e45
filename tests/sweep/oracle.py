"""Measures a family's properties on its toy model, with no code of the chapters."""

import re
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers

INPUT_IDS = torch.arange(40, 136, 4)[None]
EXAMPLE_LENGTHS = [8, 1, 15]
# Autograd nodes that only rearrange or cast a weight, and those that multiply by it or index it.
VIEW_NODES = r"(T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Select|Slice|Index(Select)?|Expand"
VIEW_NODES += r"|(Un)?[Ss]queeze|Split\w*|Unbind|Cat|Stack|Clone|ToCopy|Alias|Repeat)Backward\d"
PRODUCT_NODES = r"(Mm|Bmm|Mv|Embedding|GroupedMm)Backward\d"


def load_model(directory, **options):
    """Return the model that AutoModelForCausalLM loads, if any, and its missing weights."""
    config = transformers.AutoConfig.from_pretrained(directory)
    auto_class = transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForCausalLM
    options |= {"output_loading_info": True, "use_kernels": False, "dtype": torch.float32}
    model, report = auto_class.from_pretrained(directory, **options)
    return model.train(), report["missing_keys"]


def compute_logits(model, input_ids=INPUT_IDS, **options):
    return model(input_ids=input_ids, use_cache=False, **options).logits


def sees_later_tokens(model):
    """Ask autograd, and also replace the later tokens, since top-k choices have no gradient."""
    embeddings = []

    def record_embedding(module, inputs, output):
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with model.get_input_embeddings().register_forward_hook(record_embedding):
        logits = compute_logits(model)[:, :13]
    (gradient,) = torch.autograd.grad(logits.square().sum(), embeddings[-1])
    other_ids = torch.cat([INPUT_IDS[:, :13], INPUT_IDS[:, 13:] + 1], dim=1)
    other_logits = compute_logits(model, other_ids)[:, :13]
    later_count = INPUT_IDS.shape[1] - 13  # A family may put its own tokens before the input.
    has_gradient = bool(gradient.flatten(0, 1)[-later_count:].any())
    return has_gradient or not torch.allclose(logits, other_logits, atol=1e-5)


@torch.no_grad()
def separates_examples(model):
    """Return whether position_ids alone make packed examples give their separate logits."""
    position_ids = torch.cat([torch.arange(length) for length in EXAMPLE_LENGTHS])[None]
    separate = [compute_logits(model, ids) for ids in INPUT_IDS.split(EXAMPLE_LENGTHS, dim=1)]
    packed = compute_logits(model, position_ids=position_ids)
    return torch.allclose(packed, torch.cat(separate, dim=1), atol=1e-5)


def has_experts(model):
    return any(re.search("Experts|Mo[eE]Block", type(m).__name__) for m in model.modules())


def has_tied_layers(model):
    return any(".layers." in name for name in model.all_tied_weights_keys)


def declares_blocks(model):
    """ModernBERT's get_decoder returns its LM head, which has none."""
    model = model.get_decoder()
    has_layers = any(
        isinstance(m, transformers.GradientCheckpointingLayer) for m in model.modules()
    )
    return has_layers or bool(getattr(model, "_no_split_modules", None))


def has_uninitialized_matrix(model):
    """Return whether the family's initialize_weights skips a matrix. This overwrites `model`."""
    for module in model.modules():
        module._is_hf_initialized = False
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
        weight._is_hf_initialized = False
    model.initialize_weights()
    return any(weight.ndim > 1 and weight.isnan().any() for weight in model.parameters())


def find_matrix_names(model):
    """Return the names of the weights that the autograd graph multiplies by or embeds with."""
    # A layer may transform its kernel before the product, which the graph does not show.
    layers = [m for m in model.modules() if re.search("Linear$|Embedding$|Conv", type(m).__name__)]
    matrices = {p for layer in layers for p in layer.parameters(recurse=False)}
    visited = set()
    pending = [(compute_logits(model).grad_fn, False)]
    while pending:
        node, is_factor = entry = pending.pop()
        if node is None or entry in visited:
            continue
        visited.add(entry)
        name = type(node).__name__
        if is_factor and name == "AccumulateGrad":
            matrices.add(node.variable)
        for index, (child, _) in enumerate(node.next_functions):
            is_child_factor = (
                bool(re.fullmatch(PRODUCT_NODES, name) or "grouped_mm" in name)
                or (name.startswith(("Addmm", "Baddbmm")) and index > 0)
                or (name.startswith("Convolution") and index == 1)
                or (is_factor and bool(re.fullmatch(VIEW_NODES, name)))
            )
            pending.append((child, is_child_factor))
    return {name for name, p in model.named_parameters() if p in matrices and p.ndim > 1}


def get_loss_function(model):
    """Return the model's forward, adapted if its own loss does not shift the labels for text."""
    logits = compute_logits(model)[0]
    try:
        own_loss = model(input_ids=INPUT_IDS, labels=INPUT_IDS, use_cache=False).loss
    except ValueError:  # GIT's loss needs an image.
        return partial(compute_cross_entropy, model)
    if torch.allclose(own_loss, F.cross_entropy(logits, INPUT_IDS[0])):
        return partial(compute_shifted_loss, model)
    return model


def compute_shifted_loss(model, input_ids, labels, **options):
    return model(input_ids=input_ids[:, :-1], labels=labels[:, 1:].contiguous(), **options)


def compute_cross_entropy(model, input_ids, labels, **options):
    logits = model(input_ids=input_ids, **options).logits
    return SimpleNamespace(loss=F.cross_entropy(logits[0, :-1], labels[0, 1:]))
