"""`ladder generate`."""

import json
import shutil
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
from support.chats import create_chat_model, create_template
from support.harness import ROOT, SINGLE, run_chapter, start_ladder
from support.toys import load_exported_model
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from transformers import AutoModelForImageTextToText, AutoTokenizer

from llm_ladder.cli import parse_arguments
from llm_ladder.errors import UsageError
from llm_ladder.models.generation import print_answer
from llm_ladder.models.trained import open_trained_model

SAMPLING_FLAGS = "--max-new-tokens", 20, "--temperature", 0.1, "--seed", 1


@pytest.fixture
def generate(capsys):
    def generate_answer(model, *flags, prompt="ab"):
        capsys.readouterr()
        print_answer(parse_arguments(["generate", *map(str, [model, "--prompt", prompt, *flags])]))
        return capsys.readouterr()

    return generate_answer


def test_generate_is_greedy_unless_told_to_sample(toy_model, generate):
    tokenizer = AutoTokenizer.from_pretrained(toy_model())
    prompt_ids = torch.tensor([tokenizer.encode("ab")])
    output_ids = load_exported_model(toy_model()).generate(prompt_ids, max_new_tokens=9)
    job = start_ladder("generate", toy_model(), "--prompt", "ab", "--max-new-tokens", 9)
    greedy = tokenizer.decode(output_ids[0, 2:]) + "\n"
    assert greedy in job.wait_for_success().output
    assert "cut off after 9 tokens" in job.output
    flags = "--max-new-tokens", 9, "--temperature", 1, "--seed"
    first, repeated, other = (generate(toy_model(), *flags, seed).out for seed in (1, 1, 2))
    assert first == repeated
    assert len({first, other, greedy}) == 3


def test_generate_rejects_a_long_prompt_and_an_empty_directory(toy_model, tmp_path, generate):
    with pytest.raises(UsageError, match="takes 64"):
        generate(toy_model(), prompt="x" * 64)
    with pytest.raises(UsageError, match="cannot load a model"):
        generate(tmp_path)


def test_generate_rejects_missing_weights_and_a_plain_state_dict(toy_model, tmp_path, generate):
    model = shutil.copytree(toy_model(), tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    weights["model.norm.weight"] = torch.ones(3)
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"lacks 2 of .*layers\.1\.mlp\.up_proj"):
        generate(model)
    (model / "config.json").unlink()
    with pytest.raises(UsageError, match="plain state dict"):
        generate(model)


def add_random_adapter(model, directory):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj", "up_proj"], init_lora_weights=False
    )
    adapted_model = peft.get_peft_model(model, config)
    adapted_model.save_pretrained(directory)
    return adapted_model.eval()


@pytest.mark.parametrize("location", ["alone", "beside its base", "on a multimodal base"])
def test_generate_applies_an_adapter(location, toy_model, tmp_path, generate):
    directory = tmp_path / "adapter"
    if location == "on a multimodal base":
        base = ROOT / "tests/fixtures/format-2/qwen3_5"
        model = AutoModelForImageTextToText.from_pretrained(base, use_kernels=False)
    else:
        base = toy_model()
        model = load_exported_model(base)
    if location == "beside its base":
        shutil.copytree(base, directory)
    torch.manual_seed(0)
    token_ids = torch.tensor([[5, 6, 7]])
    expected = add_random_adapter(model, directory)(input_ids=token_ids).logits
    actual = open_trained_model(str(directory)).load()(input_ids=token_ids).logits
    torch.testing.assert_close(actual, expected)
    assert generate(directory, *SAMPLING_FLAGS).out != generate(base, *SAMPLING_FLAGS).out


def test_generate_rejects_an_adapter_that_does_not_fit_its_base(toy_model, tmp_path, generate):
    model = load_exported_model(toy_model())
    model.name_or_path = str(toy_model(num_hidden_layers=1))
    add_random_adapter(model, tmp_path)
    with pytest.raises(UsageError, match=r"cannot apply the adapter .*layers\.1\."):
        generate(tmp_path)


def test_checkpoint_answers_as_the_model_of_its_step(toy_model, out, generate):
    run_chapter(SINGLE, out, model=toy_model(tie_word_embeddings=True), lr=0.05, save_every=3)
    flags = "--max-new-tokens", 20, "--temperature", 0.5, "--seed", 1
    directories = out / "model", *sorted(out.glob("checkpoints/*"))
    final, earlier, last = (generate(directory, *flags).out for directory in directories)
    assert final == last != earlier


def test_checkpoint_keeps_a_head_that_its_config_ties(toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    job = run_chapter(SINGLE, out, model=model, max_steps=1)
    checkpoint = out / "checkpoints" / job.checkpoints[-1]
    weights = open_trained_model(str(checkpoint)).load().state_dict()
    torch.testing.assert_close(weights, open_trained_model(str(out / "model")).load().state_dict())
    assert not weights["lm_head.weight"].equal(weights["model.embed_tokens.weight"])


def test_format_1_checkpoint_answers_before_and_after_upgrade(tmp_path, generate, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    monkeypatch.chdir(directory)
    checkpoint = "text-run/checkpoints/step-000003"
    answer = generate(checkpoint, *SAMPLING_FLAGS).out
    start_ladder("upgrade", "text-run", directory=directory).wait_for_success()
    assert generate(checkpoint, *SAMPLING_FLAGS).out == answer
    assert generate("model", *SAMPLING_FLAGS).out != answer

    dcp_to_torch_save(checkpoint, tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt")
    model = load_exported_model("model")
    weights = {key.removeprefix("model."): tensor for key, tensor in state.items()}
    model.load_state_dict(weights, strict=False)
    model.save_pretrained("model")
    assert generate("model", *SAMPLING_FLAGS).out == answer


def test_reasoning_goes_to_standard_error(toy_model, tmp_path, generate):
    template = create_template(opening="'<think>' if enable_thinking else ''")
    model = create_chat_model(toy_model(), tmp_path / "model", template)
    tokenizer = AutoTokenizer.from_pretrained(model)

    def generate_fixed_reply(self, prompt_ids, **options):
        assert tokenizer.decode(prompt_ids[0]).endswith("a\n<think>")
        reply_ids = tokenizer.encode("why</think>\n\n    so</s>", add_special_tokens=False)
        return torch.cat([prompt_ids, torch.tensor([reply_ids])], dim=1)

    with mock.patch("transformers.LlamaForCausalLM.generate", generate_fixed_reply):
        printed = generate(model, "--think")
    assert printed.out == "    so\n"
    assert "(reasoning: why)" in printed.err
