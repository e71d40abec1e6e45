"""Encodes a conversation as the token ids of inference, with labels on the answers alone."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from llm_ladder.chat.conversations import (
    REASONING_FIELD,
    Conversation,
    InvalidRecordError,
    Message,
)
from llm_ladder.chat.stop_tokens import list_special_tokens
from llm_ladder.chat.templates import ChatTemplate, Exchange, dump_json
from llm_ladder.chat.unused_fields import UnusedFieldFinder
from llm_ladder.formats.prepared import IGNORE_INDEX

TOO_LONG = "longer than --seq-len"
EMPTY_TURN = "with an empty prompt or answer"
LENGTH_CHECK_CHARACTERS = 2**16  # tokenized at a time, to find out whether a text is too long
MAX_TOKENS_PER_CUT = 64  # that cutting a text can add
MAX_QUADRATIC_ANSWERS = 16  # Up to this count, rendering each answer's whole history is cheap.


class Example(NamedTuple):
    token_ids: list[int]
    labels: list[int]


class EncodedConversation(NamedTuple):
    examples: list[Example]
    remarks: set[str]  # on answers that are not in the template's own form
    unused_fields: set[str]  # the fields and columns that produced no token


class Segment(NamedTuple):
    is_continuation: bool  # If so, the exchange's prompt is only the text since the last answer.
    exchange: Exchange


class ChatEncoder:
    def __init__(self, template: ChatTemplate, max_length: int) -> None:
        self.template = template
        self.max_length = max_length
        self.unused_field_finder = UnusedFieldFinder(template)
        special_tokens = list_special_tokens(template.tokenizer)
        self.special_token_pattern = re.compile("|".join(map(re.escape, special_tokens)))

    def encode_text(self, text: str) -> list[int]:
        # A template writes its own BOS.
        return self.template.tokenizer.encode(text, add_special_tokens=False)

    def encode_conversation(self, conversation: Conversation) -> EncodedConversation:
        """Put each answer after exactly the ids that its prompt has at inference.

        A whole chat becomes one example, unless the template rewrites earlier turns.
        """
        self.check_conversation(conversation)
        history = [self.template.adapt_message(message) for message in conversation.messages]
        last_exchange = self.render_exchange(conversation, history, conversation.answer_indices[-1])
        self.check_length(last_exchange.prompt + last_exchange.answer)
        segments = None
        if len(conversation.answer_indices) > MAX_QUADRATIC_ANSWERS:
            segments = self.render_incrementally(conversation, history)

        examples: list[Example] = []
        remarks = set()
        example_texts: list[str] = []
        stop_token = ""
        for segment in segments or self.render_separately(conversation, history, last_exchange):
            prompt, answer, remark = segment.exchange
            if not (segment.is_continuation and stop_token):
                if segment.is_continuation:
                    prompt = "".join(example_texts) + prompt
                self.check_length(prompt + answer)
                examples.append(Example([], []))
                example_texts = []
                stop_token = ""
            example_texts += [prompt, answer]
            stop_token = self.append_exchange(examples[-1], stop_token, prompt, answer)
            if remark:
                remarks.add(remark)
        unused_fields = self.unused_field_finder.find_all(
            conversation, history, last_exchange.prompt
        )
        return EncodedConversation(examples, remarks, unused_fields)

    def check_conversation(self, conversation: Conversation) -> None:
        texts = [dump_json(conversation.options)]
        for index, message in enumerate(conversation.messages):
            reasoning = ""
            content = message["content"]
            if message["role"] == "assistant":
                reasoning, _, content = self.template.split_answer(message)
            needs_text = message["role"] == "user" or (index and message["role"] == "assistant")
            if needs_text and not content.strip() and "tool_calls" not in message:
                raise InvalidRecordError(EMPTY_TURN)
            other_keys = [key for key in message if key not in ("content", REASONING_FIELD)]
            texts += [reasoning, content, dump_json({key: message[key] for key in other_keys})]
        if not conversation.answer_indices:
            raise InvalidRecordError("without an answer" if conversation.messages else EMPTY_TURN)
        pattern = self.special_token_pattern
        if pattern.pattern and any(map(pattern.search, texts)):
            raise InvalidRecordError("with a special token in its text")

    def check_length(self, text: str) -> None:
        """Reject a huge text early, since a tokenizer allocates hundreds of bytes a token."""
        min_token_count = 0
        for start in range(0, len(text) - LENGTH_CHECK_CHARACTERS, LENGTH_CHECK_CHARACTERS):
            token_ids = self.encode_text(text[start : start + LENGTH_CHECK_CHARACTERS])
            min_token_count += len(token_ids) - MAX_TOKENS_PER_CUT
            if min_token_count > self.max_length:
                raise InvalidRecordError(TOO_LONG)

    def append_exchange(self, example: Example, stop_token: str, prompt: str, answer: str) -> str:
        """Append an exchange to an example that is empty or ends with `stop_token`.

        Returns the new stop token, or "" if no later prompt can begin with the example's ids.
        """
        # No token spans a stop token, so the text before it need not be tokenized again.
        start = len(self.encode_text(stop_token)) if stop_token else 0
        prompt_ids = self.encode_text(stop_token + prompt)[start:]
        joint_ids = self.encode_text(stop_token + prompt + answer)[start:]
        # This is false if one token spans the end of the prompt and the start of the answer.
        is_aligned = joint_ids[: len(prompt_ids)] == prompt_ids
        answer_ids = joint_ids[len(prompt_ids) :] if is_aligned else self.encode_text(answer)
        example.token_ids.extend(prompt_ids + answer_ids)
        example.labels.extend([IGNORE_INDEX] * len(prompt_ids) + answer_ids)
        if len(example.token_ids) > self.max_length:
            raise InvalidRecordError(TOO_LONG)
        return next(filter(answer.endswith, self.template.stop_tokens), "") if is_aligned else ""

    def render_exchange(
        self, conversation: Conversation, history: list[Message], index: int
    ) -> Exchange:
        answer = conversation.messages[index]
        return self.template.render_exchange(history[:index], answer, conversation.options)

    def render_separately(
        self, conversation: Conversation, history: list[Message], last_exchange: Exchange
    ) -> Iterator[Segment]:
        """Render each answer after its whole history, in quadratic time."""
        previous_text = ""
        for index in conversation.answer_indices:
            is_last = index == conversation.answer_indices[-1]
            exchange = (
                last_exchange if is_last else self.render_exchange(conversation, history, index)
            )
            if previous_text and exchange.prompt.startswith(previous_text):
                new_prompt = exchange.prompt.removeprefix(previous_text)
                yield Segment(True, exchange._replace(prompt=new_prompt))
            else:
                yield Segment(False, exchange)
            previous_text = exchange.prompt + exchange.answer

    def render_incrementally(
        self, conversation: Conversation, history: list[Message]
    ) -> list[Segment] | None:
        """Render a long chat in linear time. Returns None if the template does not only append.

        Each answer is rendered after only the opening turns and the previous exchange. The result
        is compared with a full rendering at answers 2, 3, 5, 9 and so on, and at the last.
        """
        indices = conversation.answer_indices
        roles = [message["role"] for message in history]
        opening_turns = history[: roles.index("assistant", 1)]

        def render_without_history(start: int, index: int) -> Exchange:
            turns = opening_turns + history[start:index]
            answer = conversation.messages[index]
            return self.template.render_exchange(turns, answer, conversation.options)

        segments = [Segment(False, self.render_exchange(conversation, history, indices[0]))]
        for count, (previous_index, index) in enumerate(pairwise(indices), 1):
            try:
                previous = render_without_history(previous_index, previous_index)
                current = render_without_history(previous_index, index)
            except InvalidRecordError:
                return None
            previous_text = previous.prompt + previous.answer
            if not current.prompt.startswith(previous_text):
                return None
            new_prompt = current.prompt.removeprefix(previous_text)
            segments.append(Segment(True, current._replace(prompt=new_prompt)))
            if count.bit_count() == 1 or index == indices[-1]:
                text = "".join(exchange.prompt + exchange.answer for _, exchange in segments)
                expected = self.render_exchange(conversation, history, index)
                if expected.answer != current.answer or expected.prompt + expected.answer != text:
                    return None
        return segments


def format_example(tokenizer: Any, example: Example) -> str:
    """Decode an example, with the tokens that are trained on between [[ and ]]."""
    text = ""
    pairs = zip(example.token_ids, example.labels, strict=True)
    for is_trained, span in groupby(pairs, lambda pair: pair[1] != IGNORE_INDEX):
        token_ids = [token_id for token_id, _ in span]
        span_text = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
        text += f"[[{span_text}]]" if is_trained else span_text
    return text
