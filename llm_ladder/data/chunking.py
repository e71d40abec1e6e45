"""Tokenizes a document of any size in chunks, with the same result as tokenizing it whole.

A cut is used only if the text after it changes no token before it. The next chunk repeats the text
before the cut as context, so a tokenizer that treats the start of a text specially, as by adding a
space, does so in tokens that are then skipped. The chapters cut at the same offsets.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TextIO

from llm_ladder.errors import UsageError

CHUNK_CHARACTERS = 8192
CONTEXT_CHARACTERS = 256
PERIOD_CHECK_CHARACTERS = 32
WORD_END = re.compile(r"\w\W")
LONG_CHUNK_CHARACTERS = 2**20  # Beyond this length, a chunk may also end within a word.
MAX_CHUNK_CHARACTERS = 2**23  # A tokenizer allocates hundreds of bytes for each token.


class Chunk(NamedTuple):
    text: str
    context_token_count: int  # the leading tokens, which belong to the previous chunk
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Any
    parses_special_tokens: bool  # whether a literal </s> becomes that token

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        encoding = self.tokenizer(
            texts, add_special_tokens=False, split_special_tokens=not self.parses_special_tokens
        )
        return encoding.input_ids

    def encode_chunks(self, chunks: list[Chunk]) -> list[list[int]]:
        all_ids = self.encode_texts([chunk.text for chunk in chunks])
        return [
            ids[chunk.context_token_count :] for chunk, ids in zip(chunks, all_ids, strict=True)
        ]

    def count_context_tokens(self, context: str, following_text: str) -> int | None:
        """Return the token count of `context`, or None if `following_text` changes its tokens."""
        joint_text = context + following_text[:CONTEXT_CHARACTERS]
        context_ids, joint_ids = self.encode_texts([context, joint_text])
        return len(context_ids) if joint_ids[: len(context_ids)] == context_ids else None

    def can_cut_within_word(self, text: str, following_text: str) -> bool:
        """In a run of digits or of one letter, the tokens depend on where the context begins."""
        contexts = [text[shift - CONTEXT_CHARACTERS :] for shift in range(3)]
        return all(self.count_context_tokens(context, following_text) for context in contexts)

    def is_context_sufficient(self, text: str, following_text: str) -> bool:
        """A context that begins in periodic text may have its tokens at other offsets."""
        context = text[-CONTEXT_CHARACTERS:]
        if context[:PERIOD_CHECK_CHARACTERS] not in context[1:]:
            return True
        suffix = following_text[:CONTEXT_CHARACTERS]
        text_ids, expected_ids = self.encode_texts([text, text + suffix])
        context_ids, joint_ids = self.encode_texts([context, context + suffix])
        return text_ids + joint_ids[len(context_ids) :] == expected_ids

    def split_document(self, file: TextIO, location: str) -> Iterator[Chunk]:
        """Yield at least one chunk. A blank document has exactly one."""
        text = file.read(CHUNK_CHARACTERS)
        context_token_count = 0
        is_first = True
        while following_text := file.read(CHUNK_CHARACTERS):
            if match := WORD_END.search(following_text, 0, CHUNK_CHARACTERS // 2):
                text += following_text[: match.start() + 1]
                following_text = following_text[match.start() + 1 :]
            is_long = len(text) > LONG_CHUNK_CHARACTERS
            if match or (is_long and self.can_cut_within_word(text, following_text)):
                context = text[-CONTEXT_CHARACTERS:]
                token_count = self.count_context_tokens(context, following_text)
                if token_count is not None and self.is_context_sufficient(text, following_text):
                    yield Chunk(text, context_token_count, is_first, is_last=False)
                    text = context
                    context_token_count = token_count
                    is_first = False
            text += following_text
            if len(text) > MAX_CHUNK_CHARACTERS:
                raise UsageError(
                    f"{location}: the text runs for more than {MAX_CHUNK_CHARACTERS:,} characters "
                    "without a token boundary at which it can be cut. Break it into lines."
                )
        yield Chunk(text, context_token_count, is_first, is_last=True)
