"""The private parts of torch and transformers that the chapters use.

If an upgrade moves one of them, its test here fails under its own name.
"""

import ast
import inspect
from pkgutil import resolve_name

import pytest
import torch
from support.harness import CHAPTERS, read_script
from support.toys import load_exported_model

# Each with the names of the parameters that we pass it.
CALLABLES = {
    "torch._dynamo.mark_static": ["index"],
    "torch._dynamo.maybe_mark_dynamic": ["index"],
    "torch._foreach_mul_": [],
    "torch.distributed.checkpoint.FileSystemReader._slice_file": ["file", "sinfo"],
    "torch.distributed.tensor._utils.compute_local_shape_and_global_offset": ["mesh", "placements"],
    "torch.profiler._ExperimentalConfig": [],
    "transformers.conversion_mapping.get_model_conversion_mapping": ["model"],
    "transformers.core_model_loading.convert_and_load_state_dict_in_model": ["load_config"],
    "transformers.core_model_loading.revert_weight_conversion": ["model", "state_dict"],
    "transformers.modeling_utils.LoadStateDictConfig": ["weight_mapping"],
    "transformers.modeling_utils.load_state_dict": ["map_location", "disable_mmap"],
}
MODEL_ATTRIBUTES = ["_no_split_modules", "_is_hf_initialized", "_modules"]
MODEL_ATTRIBUTES += ["_supports_flash_attn", "_supports_sdpa"]
OTHER_NAMES = ["_attn_implementation", "_base", "_dynamo", "_exit", "_model_mapping"]


@pytest.mark.parametrize("name", CALLABLES)
def test_private_callable_exists_with_its_parameters(name):
    assert callable(function := resolve_name(name))
    assert all(each in inspect.signature(function).parameters for each in CALLABLES[name])


@pytest.mark.parametrize("name", MODEL_ATTRIBUTES)
def test_private_model_attribute_exists(name, toy_model):
    assert getattr(load_exported_model(toy_model()), name)


def test_other_private_attributes_exist(toy_model):
    model = load_exported_model(toy_model())
    assert model.config._attn_implementation == "sdpa"
    mapping = resolve_name("transformers.AutoModelForCausalLM._model_mapping")
    assert mapping[type(model.config)] is type(model)
    assert resolve_name("torch._dynamo.config.optimize_ddp") is not None


def test_view_refers_to_its_base_with_the_bases_attributes():
    mask = torch.ones(2, 3)
    mask.packing = "value"
    assert mask.view(2, -1)._base.packing == "value"


@pytest.mark.parametrize("layout", CHAPTERS, ids=str)
def test_chapter_uses_no_other_private_attribute(layout):
    known_names = {*MODEL_ATTRIBUTES, *OTHER_NAMES, *(name.split(".")[-1] for name in CALLABLES)}
    nodes = ast.walk(ast.parse(read_script(layout.chapter)))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in names if name[0] == "_" and name[1] != "_"} <= known_names
