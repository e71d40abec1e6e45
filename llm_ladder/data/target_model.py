"""The model that data is prepared for: its tokenizers, and the input that it cannot take."""

import argparse
import sys
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import numpy as np

from llm_ladder.chat.stop_tokens import configure_stop_token
from llm_ladder.chat.templates import PLAIN_TEMPLATE, ChatTemplate
from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.models.config import get_max_length, load_config, read_stop_ids
from llm_ladder.models.embeddings import StoredEmbeddings
from llm_ladder.models.files import list_weight_files, resolve_model_directory
from llm_ladder.models.isolation import supports_packing
from llm_ladder.models.tokenizer import add_missing_eos, get_bos_ids, read_tokenizer

MAX_LISTED_TOKENS = 8


class TargetModel:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        directory = resolve_model_directory(args.model)
        self.config = load_config(directory)
        self.max_length = get_max_length(self.config)
        if args.seq_len > self.max_length:
            raise UsageError(
                f"--seq-len {args.seq_len} is above the model's {self.max_length}. Use less."
            )
        self.tokenizer_path = (
            resolve_model_directory(args.tokenizer) if args.tokenizer else directory
        )
        self.tokenizer = read_tokenizer(self.tokenizer_path)  # for text; `template` has a copy
        self.lacked_eos = add_missing_eos(self.tokenizer)
        self.embeddings = StoredEmbeddings(directory, self.config, self.tokenizer)
        token_ids = set(self.tokenizer.get_vocab().values())
        self.tokenizer_size = max(token_ids) + 1
        # A model without weights, or with another vocabulary, can only be trained from scratch.
        is_local = args.model == "tiny" or Path(args.model).exists()
        lacks_weights = is_local and not list_weight_files(directory)
        max_ordinary_id = max(token_ids - set(self.embeddings.added_ids), default=0)
        has_other_vocabulary = max_ordinary_id >= self.embeddings.size
        self.from_scratch: bool = args.from_scratch or lacks_weights or has_other_vocabulary
        self.replaced_stop_token: str | None = None
        if args.mended_model and self.from_scratch:
            raise UsageError("--mended-model is for trained weights, and this model gets new ones.")
        if args.mended_model:
            self.download_weights()

    @property
    def vocab_size(self) -> int:
        """The number of valid token ids. New weights are sized for --tokenizer."""
        if self.from_scratch and self.args.tokenizer:
            return self.tokenizer_size
        return max(self.tokenizer_size, self.embeddings.size)

    @cached_property
    def uses_packing(self) -> bool:
        return self.args.packing and supports_packing(self.config, self.args.seq_len)

    def download_weights(self) -> None:
        if not list_weight_files(self.embeddings.directory):
            print(f"Downloading {self.args.model}, to inspect its embeddings.", file=sys.stderr)
            directory = resolve_model_directory(self.args.model, with_weights=True)
            self.embeddings = StoredEmbeddings(directory, self.config, self.tokenizer)
            vars(self).pop("is_unusable", None)

    @cached_property
    def template(self) -> ChatTemplate:
        """The chat template, with a tokenizer of its own whose EOS is the end of an answer."""
        tokenizer = deepcopy(self.tokenizer)
        if not tokenizer.chat_template:
            prefix = "{{ bos_token }}" if get_bos_ids(tokenizer) else ""
            tokenizer.chat_template = prefix + PLAIN_TEMPLATE
        added_tokens = tokenizer.added_tokens_decoder
        stop_ids = read_stop_ids(self.embeddings.directory, self.config)
        stop_tokens = [added_tokens[index].content for index in stop_ids if index in added_tokens]
        if self.from_scratch and self.args.tokenizer:  # The config's ids are another tokenizer's.
            stop_tokens = [tokenizer.eos_token]
        with translate_errors("cannot use the model's chat template", "Name another --tokenizer."):
            template, self.replaced_stop_token = configure_stop_token(
                tokenizer, stop_tokens, self.is_untrained_stop_token
            )
        return template

    def is_untrained_stop_token(self, token: str) -> bool:
        """Return whether the model never learned a token that its config does not stop at."""
        if self.from_scratch:
            return False
        self.download_weights()
        token_id = self.tokenizer.convert_tokens_to_ids(token)
        return bool(self.args.tokenizer) or self.embeddings.was_never_target(token_id)

    @cached_property
    def is_unusable(self) -> np.ndarray:
        """For each token id, whether the model lacks an embedding to start training from."""
        mask = np.zeros(self.vocab_size, bool)
        if not (self.from_scratch or self.args.mended_model):
            mask[self.embeddings.find_unusable_ids()] = True
        return mask

    def check_tokens(self, token_ids: np.ndarray) -> None:
        if (max_id := token_ids.max(initial=0)) >= self.vocab_size:
            raise UsageError(f"token id {max_id} is outside the model's {self.vocab_size} tokens.")
        unusable_ids = np.unique(token_ids[self.is_unusable[token_ids]]).tolist()
        if not unusable_ids:
            return
        names = ", ".join(self.tokenizer.convert_ids_to_tokens(unusable_ids[:MAX_LISTED_TOKENS]))
        size = self.embeddings.size
        if unusable_ids[-1] >= size:
            cause = f"which were added to the tokenizer beyond the model's {size:,} embeddings"
        else:
            cause = "which the model never learned: their embeddings are zero, and give NaN"
        raise UsageError(
            f"the data needs the tokens {names}, {cause}. Add --mended-model DIR to get a copy of "
            "the model that has embeddings for them, or --from-scratch if it gets new weights."
        )
