"""What a record becomes under a chat template: the server's prompt, and all of the answer, once."""

import json
import os
import re
from itertools import groupby
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import (
    SPECIAL_TOKEN_PATTERN,
    create_chat,
    create_chat_tokenizer,
    create_template,
    get_real_template,
    read_real_templates,
)

from llm_ladder.chat.conversations import ChatColumns, InvalidRecordError, parse_conversation
from llm_ladder.chat.encoding import ChatEncoder, format_example
from llm_ladder.chat.stop_tokens import configure_stop_token

STRIPS_REASONING = "m.content.split('</think>')[-1]"
READS_FIELD = "'<think>' ~ m.reasoning_content ~ '</think>' ~ m.content"
HAS_THINKING_OPTION = "'<think>' if enable_thinking else '<think></think>'"
CALL = {"id": "call12345", "type": "function", "function": {"name": "lookup", "arguments": {}}}
TOOL = {"name": "lookup", "description": "Finds it.", "parameters": {"type": "object"}}
TOOL["parameters"] |= {"properties": {"word": {"type": "string", "description": "It."}}}
TOOLS = [{"type": "function", "function": TOOL}]


def create_tool_call(**arguments):
    return CALL | {"function": {"name": "lookup", "arguments": arguments}}


@pytest.fixture(scope="module")
def create_encoder(toy_model):
    def create(source, length=10**5, stop_tokens=("</s>",), is_untrained=False):
        tokenizer = create_chat_tokenizer(toy_model(), source)
        template, _ = configure_stop_token(tokenizer, list(stop_tokens), lambda _: is_untrained)
        return ChatEncoder(template, length)

    return create


def encode_record(encoder, record):
    return encoder.encode_conversation(parse_conversation(record, ChatColumns(), "row 1"))


def format_record(encoder, record):
    tokenizer = encoder.template.tokenizer
    texts = [
        format_example(tokenizer, example) for example in encode_record(encoder, record).examples
    ]
    return " | ".join(text.removeprefix("</s>") for text in texts).replace("<turn>", "")


def find_answers(examples):
    """Yield the ids before each span of targets, and those of the span."""
    for ids, labels in examples:
        start = 0
        for is_target, span in groupby(labels, lambda label: label >= 0):
            end = start + len(list(span))
            if is_target:
                assert labels[start:end] == ids[start:end]
                yield ids[:start], ids[start:end]
            start = end


INLINE = {"content": "<think>why</think>so"}
IN_FIELD = {"content": "so", "reasoning_content": "why"}
PARTS = {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "so"}]}


@pytest.mark.parametrize(
    ("source", "answer", "expected"),
    [
        (create_template(READS_FIELD), IN_FIELD, "[[<think>why</think>so<end>]]"),
        (
            create_template(READS_FIELD),
            {"content": "so", "thinking": "why"},
            "[[<think>why</think>so<end>]]",
        ),
        (create_template(READS_FIELD), PARTS, "[[<think>why</think>so<end>]]"),
        (create_template(READS_FIELD), INLINE, "[[<think>why</think>so<end>]]"),
        (create_template(STRIPS_REASONING), INLINE, "[[<think>why</think>so<end>]]"),
        (create_template(), IN_FIELD, "[[<think>\nwhy\n</think>\n\nso<end>]]"),
        (create_template(STRIPS_REASONING, "'<think>'"), INLINE, "<think>[[why</think>so<end>]]"),
        (
            create_template(STRIPS_REASONING, "'<think>'"),
            {"content": "why</think>so"},
            "<think>[[why</think>so<end>]]",
        ),
        (
            create_template(STRIPS_REASONING, "'<think>'"),
            {"content": "so"},
            "<think>[[</think>so<end>]]",
        ),
        (create_template(opening="'<think>'"), INLINE, "<think>[[why</think>so<end>]]"),
        (
            create_template(READS_FIELD, HAS_THINKING_OPTION),
            IN_FIELD,
            "<think>[[why</think>so<end>]]",
        ),
        (
            create_template(READS_FIELD, HAS_THINKING_OPTION),
            {"content": "so"},
            "<think></think>[[so<end>]]",
        ),
        (
            create_template(STRIPS_REASONING, "'<think></think>'"),
            {"content": "so"},
            "<think></think>[[so<end>]]",
        ),
        (
            create_template(READS_FIELD, "'<think></think>'"),
            IN_FIELD,
            "<think></think>[[<think>why</think>so<end>]]",
        ),
        (
            create_template("m.content.split('</thought>')[-1]", "'<thought>'"),
            INLINE,
            "<thought>[[why</thought>so<end>]]",
        ),
        (
            create_template(STRIPS_REASONING),
            {"content": "<think>why</think>so </think> it is"},
            "[[<think>why</think>so </think> it is<end>]]",
        ),
    ],
    ids=range(16),
)
def test_think_blocks_are_well_formed(source, answer, expected, create_encoder):
    record = {"messages": [{"role": "user", "content": "q"}, {"role": "assistant"} | answer]}
    assert format_record(create_encoder(source), record) == "u\nq<end>\na\n" + expected


ONE_EXCHANGE = "u\nq<end>\na\n[[r<end>]]"
WITH_SYSTEM = "s\nbe<end>\n" + ONE_EXCHANGE
CALL_AS_TEXT = '<tool_call>\n{"name": "lookup", "arguments": {"word": "é"}}\n</tool_call>'
CALL_WITH_JSON_ARGUMENTS = {"name": "lookup", "arguments": '{"word": "\\u00e9"}'}


def create_turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "q", "completion": "r", "system": "be"}, WITH_SYSTEM),
        ({"messages": create_chat("q", "r"), "system": "be"}, WITH_SYSTEM),
        ({"messages": create_turns(("developer", "be")) + create_chat("q", "r")}, WITH_SYSTEM),
        ({"messages": create_chat("", "q", "r")}, ONE_EXCHANGE),
        (
            {"messages": create_chat([{"type": "text", "text": t} for t in ("", "q")], "r")},
            ONE_EXCHANGE,
        ),
        (
            {"conversations": create_turns(("human", "q"), ("gpt", "r"), keys=("from", "value"))},
            ONE_EXCHANGE,
        ),
        ({"instruction": "q", "input": "", "output": "r", "text": "q r"}, ONE_EXCHANGE),
        ({"instruction": "q", "input": "x", "output": "r"}, ONE_EXCHANGE.replace("q", "q\n\nx")),
        ({"prompt": "q", "completion": "    r\n"}, ONE_EXCHANGE.replace("r<", "    r\n<")),
        (
            {"messages": [*create_turns(("user", "q")), {"role": "assistant", "refusal": "r"}]},
            ONE_EXCHANGE,
        ),
        (
            {"prompt": "q", "completion": "r", "reasoning": "why"},
            ONE_EXCHANGE.replace("[[", "[[<think>\nwhy\n</think>\n\n"),
        ),
        (
            {
                "prompt": create_chat("p", "no") + create_chat("q", "r")[:1],
                "completion": create_chat("q", "r")[1:],
            },
            "u\np<end>\na\nno<end>\n" + ONE_EXCHANGE,
        ),
        (
            {
                "messages": [m | {"weight": 0} for m in create_chat("p", "no")]
                + create_chat("q", "r")
            },
            "u\np<end>\na\nno<end>\n" + ONE_EXCHANGE,
        ),
        ({"messages": create_chat("q", "r"), "tools": TOOLS}, "Tool lookup. " + ONE_EXCHANGE),
        (
            {"messages": create_chat("q", "r"), "tools": json.dumps([TOOL])},
            "Tool lookup. " + ONE_EXCHANGE,
        ),
        (
            {
                "messages": [
                    *create_turns(("user", "q")),
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": CALL_WITH_JSON_ARGUMENTS}],
                    },
                ]
            },
            ONE_EXCHANGE.replace("r<", CALL_AS_TEXT + "<"),
        ),
        (
            {
                "conversations": create_turns(
                    ("human", "q"),
                    ("function_call", json.dumps(CALL_WITH_JSON_ARGUMENTS)),
                    ("observation", {"n": 1}),
                    ("gpt", "r"),
                    keys=("from", "value"),
                )
            },
            f'u\nq<end>\na\n[[{CALL_AS_TEXT}<end>]]\nt\n{{"n": 1}}<end>\na\n[[r<end>]]',
        ),
    ],
    ids=range(17),
)
def test_each_chat_schema_gives_the_expected_targets(record, expected, create_encoder):
    assert format_record(create_encoder(create_template()), record) == expected


def test_encoder_reports_unused_fields(create_encoder):
    messages = [m | {"name": "ann", "mood": "glad"} for m in create_chat("be", "q", "r")]
    record = {
        "messages": messages + create_chat("more", "")[:1],
        "id": 7,
        "blank": "",
        "tools": TOOLS,
    }
    record["chat_template_kwargs"] = {"chat_template": "mine", "tone": "dry"}
    source = create_template("m.mood ~ tone ~ m.content").replace("tools or []", "[]")
    source = source.replace("in messages", "in messages if m.role != 'system'")
    assert encode_record(create_encoder(source), record).unused_fields == {
        "the column 'id'",
        "the field 'name'",
        "the field 'tools'",
        "the field 'chat_template'",
        "the text of some 'system' turns",
        "the turns after the last answer",
    }


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (create_chat([{"type": "image_url", "image_url": "a.png"}], "r"), "not text"),
        (create_chat("q", "<think>cut"), "never closes"),
        (create_chat("q", "<think>why</think>"), "empty"),
        (create_chat("q", "<think><end></think>r"), "special token"),
        ([m | {"weight": 0} for m in create_chat("q", "r")], "without an answer"),
    ],
)
def test_encoder_rejects_invalid_records(messages, reason, create_encoder):
    with pytest.raises(InvalidRecordError, match=reason):
        encode_record(create_encoder(create_template()), {"messages": messages})


def assert_answers_follow_prompts(encoder, messages, tools=None):
    """Check that each answer follows its inference prompt, and is trained on once."""
    template = encoder.template
    tokenizer = template.tokenizer
    examples, remarks, _ = encode_record(encoder, {"messages": messages, "tools": tools})
    answers = list(find_answers(examples))
    answer_indices = [index for index, turn in enumerate(messages) if turn["role"] == "assistant"]
    assert len(answers) == len(answer_indices)
    answer_texts = [tokenizer.decode(answer) for _, answer in answers]
    for answer_index, (prompt, _), text in zip(answer_indices, answers, answer_texts, strict=True):
        words = re.findall(r"W\d+_", json.dumps(messages[answer_index]))
        assert [re.findall(r"W\d+_", text).count(word) for word in words] == [1] * len(words)
        assert set(re.findall(r"W\d+_", text)) == set(words) and "zq" not in text
        (stop_token,) = {token for token in template.stop_tokens if token in text}
        assert text.endswith(stop_token)

        history = [template.adapt_message(turn) for turn in messages[:answer_index]]
        if template.needs_content_parts:
            history = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in history]
        thinking_options = [{name: True} for name in re.findall(r"(\w+)=true", " ".join(remarks))]
        inference_prompts = [
            tokenizer.apply_chat_template(history, tools, add_generation_prompt=True, **options)
            for options in [{}, *thinking_options]
        ]
        assert prompt in [item.input_ids for item in inference_prompts]
        turn = re.split(r"W\d+_", tokenizer.decode(prompt))[-1] + text
        tags = "".join(re.findall(r"<(/?t)hink>", turn))
        # A few families write only the closing tag before an answer without reasoning.
        assert re.fullmatch(r"(t/t)?|/t" if "always" not in str(remarks) else "(t/t)+", tags), turn


def create_answer(kind, number):
    content = f"W{number}1_"
    reasoning = f"W{number}2_"
    return {"role": "assistant"} | {
        "plain": {"content": content},
        "inline": {"content": f"<think>\n{reasoning}\n</think>\n\n{content}"},
        "field": {"content": content, "reasoning_content": reasoning},
        "call": {"content": "", "tool_calls": [create_tool_call(word=content)]},
        "words and call": {"content": reasoning, "tool_calls": [create_tool_call(word=content)]},
        "thought and call": {
            "content": "",
            "thinking": reasoning,
            "tool_calls": [create_tool_call(word=content)],
        },
    }[kind]


def create_marked_chat(kinds):
    messages = []
    for number, kind in enumerate(kinds, 1):
        question = {"role": "user"}
        if messages and "tool_calls" in messages[-1]:
            question = {"role": "tool", "tool_call_id": CALL["id"], "name": "lookup"}
        messages += question | {"content": f"W{number}0_"}, create_answer(kind, number)
    return [
        {"reasoning_content" if k == "thinking" else k: v for k, v in m.items()} for m in messages
    ]


KINDS = ["plain", "inline", "field", "call", "words and call", "thought and call"]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(
        [
            "m.content",
            "m.content | trim",
            STRIPS_REASONING,
            READS_FIELD,
            f"{READS_FIELD} if loop.last else {STRIPS_REASONING}",
        ]
    ),
    st.sampled_from(
        ["''", "'<think>'", "'<think>\n'", "'<think>\n\n</think>\n\n'", HAS_THINKING_OPTION]
    ),
    st.lists(st.sampled_from(KINDS), min_size=1, max_size=4),
)
def test_answers_follow_inference_prompts_in_generated_templates(
    create_encoder, answer, opening, kinds
):
    assert_answers_follow_prompts(
        create_encoder(create_template(answer, opening)), create_marked_chat(kinds), TOOLS
    )


# One template of each kind. ALL_TEMPLATES=1 takes all that trl ships.
SAMPLED_FAMILIES = [
    "deepseekv3_v6",
    "deepseek_r1_distill",
    "gemma3",
    "gemma4_v10",
    "glm4_7",
    "gptoss",
]
SAMPLED_FAMILIES += ["llama3_1", "mistral_nemo", "phi3", "qwen3", "qwen3_5_nothink", "smolvlm"]
FAMILIES = list(read_real_templates()) if "ALL_TEMPLATES" in os.environ else SAMPLED_FAMILIES


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_follow_inference_prompts_in_real_templates(name, create_encoder):
    encoder = create_encoder(get_real_template(name))
    assert_answers_follow_prompts(encoder, create_marked_chat(["inline", "plain", "field"]))
    assert_answers_follow_prompts(encoder, create_marked_chat(["plain", "plain"]))
    for kind in KINDS[3:]:
        assert_answers_follow_prompts(encoder, create_marked_chat([kind]), TOOLS)
    try:
        assert_answers_follow_prompts(encoder, create_marked_chat(["call", "field"]), TOOLS)
    except InvalidRecordError as reason:  # Some have no role for a tool's result, and say so.
        assert "refused by the chat template" in str(reason)

    # `ladder generate` splits what the model has learned to generate.
    for kind, parts in {"field": ["W12_", "W11_"], "plain": ["", "W11_"]}.items():
        ((prompt, answer),) = find_answers(
            encode_record(encoder, {"messages": create_marked_chat([kind])}).examples
        )
        texts = map(encoder.template.tokenizer.decode, (prompt, answer[:-1]))
        reply = encoder.template.split_generated_text(*texts)
        assert [re.sub(SPECIAL_TOKEN_PATTERN, "", part).strip() for part in reply] == parts


def test_tool_call_ends_with_the_tool_stop_token(create_encoder):
    glm = create_encoder(
        get_real_template("glm4moe"), stop_tokens=["</s>", "<|user|>", "<|observation|>"]
    )
    text = format_record(glm, {"messages": create_marked_chat(["call", "plain"])})
    assert "</tool_call><|observation|>]]" in text and text.endswith("W21_<|user|>]]")
    harmony = create_encoder(get_real_template("gptoss"), stop_tokens=["<|return|>", "<|call|>"])
    text = format_record(harmony, {"messages": create_marked_chat(["call", "field"])})
    assert '{"word": "W11_"}<|call|>]]' in text and text.endswith("W21_<|return|>]]")


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "gemma3", "deepseekv3_v3", "phi3"])
def test_replacing_the_stop_token_changes_only_the_ends_of_answers(name, create_encoder):
    before = create_encoder(get_real_template(name)).template
    after = create_encoder(get_real_template(name), is_untrained=True).template
    messages = create_chat("q", "r", "p", "s")
    expected = re.sub(
        rf"(?<=\b[rs]){re.escape(before.answer_stop_token)}",
        "</s>",
        before.render(messages, False, {}),
    )
    assert after.render(messages, False, {}).startswith(expected.rpartition("s</s>")[0] + "s</s>")
    assert after.tokenizer.eos_token == "</s>" != before.answer_stop_token


def measure_encoding(encoder, record):
    """Return the result, and the number of characters that were rendered or tokenized."""
    tokenizer = encoder.template.tokenizer
    sizes = []

    def render(*arguments, original=tokenizer.apply_chat_template, **options):
        text = original(*arguments, **options)
        sizes.append(len(text))
        return text

    def tokenize(text, original=tokenizer.encode, **options):
        sizes.append(len(text))
        return original(text, **options)

    with mock.patch.multiple(tokenizer, apply_chat_template=render, encode=tokenize):
        return encode_record(encoder, record), sum(sizes)


def test_long_chat_is_encoded_in_linear_time(create_encoder):
    character_counts = {}
    for count in (40, 400):
        messages = create_chat("be", *(f"W{n:04}_" for n in range(2 * count)))
        (examples, *_), character_counts[count] = measure_encoding(
            create_encoder(create_template()), {"messages": messages}
        )
        assert len(examples) == 1 and len(list(find_answers(examples))) == count
    assert character_counts[400] < 12 * character_counts[40]
    assert_answers_follow_prompts(create_encoder(create_template()), messages[:81])
    # This template numbers its turns, so that no exchange can be rendered apart from the others.
    assert_answers_follow_prompts(
        create_encoder(create_template("loop.index ~ m.content")), messages[:81]
    )


def test_huge_record_is_rejected_before_tokenization(create_encoder):
    encoder = create_encoder(create_template(), length=2048)
    with mock.patch.object(encoder, "encode_text", wraps=encoder.encode_text) as tokenize:
        for messages in (
            create_chat("word " * 4 * 10**6, "r"),
            create_chat("q", "word " * 4 * 10**6),
        ):
            with pytest.raises(InvalidRecordError, match="longer than"):
                encode_record(encoder, {"messages": messages})
    assert sum(len(item.args[0]) for item in tokenize.call_args_list) <= 2 * 2**16


def test_tool_template_renders_the_calls(toy_model):
    tokenizer = create_chat_tokenizer(toy_model(), create_template())
    calls = "(m.tool_calls[0].function | tojson) if m.tool_calls else m.content"
    tokenizer.chat_template = {"default": create_template(), "tool_use": create_template(calls)}
    encoder = ChatEncoder(configure_stop_token(tokenizer, ["</s>"], lambda _: False)[0], 999)
    text = format_record(encoder, {"messages": create_marked_chat(["call"]), "tools": TOOLS})
    assert text.endswith('[[{"name": "lookup", "arguments": {"word": "W11_"}}<end>]]')
