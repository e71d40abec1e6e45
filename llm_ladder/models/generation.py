"""Generates a trained model's answer, with the chat template and stop tokens that it learned."""

import argparse
import sys
from typing import Any

import torch
import transformers

from llm_ladder.chat.conversations import InvalidRecordError
from llm_ladder.chat.stop_tokens import list_special_tokens
from llm_ladder.chat.templates import THINKING_OPTIONS, ChatTemplate
from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.models.config import get_max_length, read_stop_ids
from llm_ladder.models.tokenizer import get_bos_ids
from llm_ladder.models.trained import open_trained_model


def print_answer(args: argparse.Namespace) -> None:
    directory, config, tokenizer, load_weights = open_trained_model(args.model)
    template = None
    if tokenizer.chat_template and not args.raw:
        with translate_errors("cannot use the model's chat template", "Add --raw."):
            template = ChatTemplate(tokenizer)
    prompt_ids = encode_chat(args, template) if template else encode_text(args, tokenizer)
    max_length = get_max_length(config)
    if len(prompt_ids) >= max_length:
        raise UsageError(
            f"the prompt has {len(prompt_ids)} tokens, and the model takes {max_length} in all."
        )
    stop_ids = [tokenizer.eos_token_id, *read_stop_ids(directory, config)]
    max_new_tokens = min(args.max_new_tokens, max_length - len(prompt_ids))
    output_ids = generate_ids(load_weights(), prompt_ids, stop_ids, max_new_tokens, args)

    has_stopped = output_ids[-1] in stop_ids
    options = {"skip_special_tokens": not template, "clean_up_tokenization_spaces": False}
    # Decoded without the prompt, an answer's first token can lose its space.
    prompt = tokenizer.decode(prompt_ids, **options)
    text = tokenizer.decode(output_ids[:-1] if has_stopped else output_ids, **options)
    answer = text[len(prompt) :]
    if template:
        reasoning, answer = split_reply(template, prompt, answer)
        if reasoning:
            print(f"(reasoning: {reasoning})", file=sys.stderr, flush=True)
    print(answer, flush=True)
    if not has_stopped:
        new_token_count = len(output_ids) - len(prompt_ids)
        print(f"(cut off after {new_token_count} tokens, with no stop token)", file=sys.stderr)


def encode_chat(args: argparse.Namespace, template: ChatTemplate) -> list[int]:
    # `echo` appends a line break.
    text = sys.stdin.read().removesuffix("\n") if args.prompt == "-" else args.prompt
    messages = [{"role": "system", "content": args.system}] if args.system else []
    messages.append({"role": "user", "content": text})
    options = {} if args.think is None else dict.fromkeys(THINKING_OPTIONS, args.think)
    with translate_errors("cannot use this prompt", "Leave out --system.", (InvalidRecordError,)):
        prompt = template.render(messages, True, options)
    return template.tokenizer.encode(prompt, add_special_tokens=False)  # A template writes its BOS.


def encode_text(args: argparse.Namespace, tokenizer: Any) -> list[int]:
    if args.system or args.think is not None:
        raise UsageError("--system and --think need a chat template. Put all text into --prompt.")
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    token_ids = get_bos_ids(tokenizer) + tokenizer.encode(text, add_special_tokens=False)
    # In training, EOS precedes each document, so it also serves as an empty prompt.
    return token_ids or [tokenizer.eos_token_id]


def generate_ids(
    model: Any,
    prompt_ids: list[int],
    stop_ids: list[int],
    max_new_tokens: int,
    args: argparse.Namespace,
) -> list[int]:
    """Return the prompt's ids and the new ones."""
    # The model's saved sampling settings are dropped, so that greedy decoding is greedy.
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=stop_ids, pad_token_id=stop_ids[0]
    )
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "use_cache": True}
    if args.temperature:
        options |= {"do_sample": True, "temperature": args.temperature}
        options |= {"top_p": args.top_p, "top_k": 0}
    torch.manual_seed(torch.seed() if args.seed is None else args.seed)
    input_ids = torch.tensor([prompt_ids], device=model.device)
    output = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)
    return output[0].tolist()


def split_reply(template: ChatTemplate, prompt: str, text: str) -> tuple[str, str]:
    """Return the reasoning and the answer, without special tokens or the template's spacing."""
    reasoning, answer = template.split_generated_text(prompt, text)
    for token in list_special_tokens(template.tokenizer):
        reasoning = reasoning.replace(token, "")
        answer = answer.replace(token, "")
    # A template may put a space or a blank line first. An indent belongs to the answer.
    answer = answer.lstrip("\n").rstrip()
    if not answer.startswith("  "):
        answer = answer.removeprefix(" ")
    return reasoning.strip(), answer
