"""Chooses the token that ends an answer, so that the trained model stops generating."""

import json
from collections.abc import Callable
from typing import Any

from llm_ladder.chat.templates import (
    CONTENT_MARKER,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_CALL_ID,
    PROBE_QUESTION,
    QUESTION_MARKER,
    REASONING_MARKER,
    ChatTemplate,
    get_common_prefix,
)

# Renders a template unchanged, and then replaces the token that ends each assistant turn.
REPLACEMENT_TEMPLATE = """{{%- set original_text %}}
{{% set eos_token = {eos} %}}
{source}{{% endset %}}
{{%- for turn in original_text.split({old}) %}}
{{{{- turn }}}}{{% if not loop.last %}}{{{{ {new} if {header} in turn else {old} }}}}{{% endif %}}
{{%- endfor %}}"""


def list_special_tokens(tokenizer: Any) -> list[str]:
    return [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]


def find_tokens(tokens: list[str], text: str) -> list[str]:
    """Return the `tokens` that occur in `text`, in order of first occurrence."""
    return sorted({token for token in tokens if token in text}, key=text.find)


def extract_between(text: str, start_marker: str, end_marker: str) -> str:
    return text.rpartition(start_marker)[2].partition(end_marker)[0]


def create_template(tokenizer: Any, model_stop_tokens: list[str]) -> ChatTemplate:
    """Return the tokenizer's template, with the tokens at which its answers end."""
    template = ChatTemplate(tokenizer)
    # A token that also closes the reasoning would stop generation before the answer.
    reasoning_answer = PROBE_ANSWER | {template.reasoning_field or "": REASONING_MARKER}
    after_reasoning = template.render_probe(reasoning_answer).partition(REASONING_MARKER)[2]
    reasoning_end = after_reasoning.partition(CONTENT_MARKER)[0]
    model_tokens = [token for token in model_stop_tokens if token not in reasoning_end]
    special_tokens = [
        token for token in list_special_tokens(tokenizer) if token not in reasoning_end
    ]

    after_answer = template.render_probe(PROBE_ANSWER).rpartition(CONTENT_MARKER)[2]
    candidates = find_tokens(special_tokens + model_tokens, after_answer)
    # Some templates end a turn only with the first token of the next one.
    two_questions = template.render_probe(PROBE_ANSWER, PROBE_QUESTION)
    separator = extract_between(two_questions, CONTENT_MARKER, QUESTION_MARKER)
    separator_tokens = find_tokens(model_tokens, separator)
    # The model's own stop token is preferred if it also ends an answer in the middle of a chat.
    preferred = [token for token in candidates if token in separator_tokens]
    ranked_tokens = [*preferred, *candidates, *separator_tokens, tokenizer.eos_token]
    template.answer_stop_token = ranked_tokens[0]

    tool_result = {"role": "tool", "content": CONTENT_MARKER, "tool_call_id": PROBE_CALL_ID}
    call_and_result = template.render_probe(template.adapt_message(PROBE_CALL), tool_result)
    separator = extract_between(call_and_result, REASONING_MARKER, CONTENT_MARKER)
    ranked_tokens = [*find_tokens(model_tokens, separator), template.answer_stop_token]
    template.call_stop_token = ranked_tokens[0]
    template.stop_tokens = [template.answer_stop_token, *model_tokens]
    return template


def replace_stop_token(template: ChatTemplate, new_token: str) -> None:
    """Make the tokenizer's template end the assistant's turns, and no others, with `new_token`.

    A base model reads EOS as the start of an unrelated text, so a user's turn keeps its token.
    """
    tokenizer = template.tokenizer
    old_token = template.answer_stop_token
    prompt = template.render([PROBE_QUESTION], True, {})
    prompt = get_common_prefix(prompt, template.render_probe(PROBE_ANSWER))
    after_question = template.trailing_tags.sub("", prompt).rpartition(QUESTION_MARKER)[2]
    header = after_question.partition(old_token)[2].strip()
    values = {"eos": tokenizer.eos_token, "old": old_token, "new": new_token, "header": header}
    literals = {name: json.dumps(value, ensure_ascii=False) for name, value in values.items()}

    def wrap_source(source: str) -> str:
        return REPLACEMENT_TEMPLATE.format(source=source.removesuffix("\n"), **literals)

    sources = tokenizer.chat_template
    if isinstance(sources, dict):  # Some tokenizers have a second template, for tools.
        tokenizer.chat_template = {name: wrap_source(source) for name, source in sources.items()}
    else:
        tokenizer.chat_template = wrap_source(sources)


def configure_stop_token(
    tokenizer: Any, model_stop_tokens: list[str], is_untrained: Callable[[str], bool]
) -> tuple[ChatTemplate, str | None]:
    """Make the token that ends an answer the tokenizer's EOS.

    Returns the template, and its former stop token if the model's own EOS replaced that.
    """
    template = create_template(tokenizer, model_stop_tokens)
    stop_token = template.answer_stop_token
    replaced_token = None
    if model_stop_tokens and stop_token not in model_stop_tokens and is_untrained(stop_token):
        replaced_token = stop_token
        stop_token = model_stop_tokens[0]
        replace_stop_token(template, stop_token)
    tokenizer.eos_token = stop_token
    return create_template(tokenizer, model_stop_tokens), replaced_token
