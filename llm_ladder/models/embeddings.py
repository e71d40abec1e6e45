"""Finds the tokens that a model never learned, before a GPU is allocated to train on them."""

from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from llm_ladder.errors import translate_errors
from llm_ladder.formats.atomic import create_directory_atomically
from llm_ladder.models.config import read_stop_ids
from llm_ladder.models.loading import load_model, load_stored_tensors
from llm_ladder.models.tokenizer import write_tokenizer

# Two rows of the LM head with a higher cosine similarity never had targets of their own.
MAX_TRAINED_SIMILARITY = 0.95
# As a fraction of a typical row's norm. Below it, RMSNorm's gradient is 1,000 times too large.
MIN_TRAINED_NORM = 1e-3
VOCAB_SIZE_MULTIPLE = 64  # so that tensor parallelism can split the vocabulary
INPUT_NAMES = ("embed_tokens", "wte", "embed_in", "word_embeddings", "tok_embeddings", "embeddings")
HEAD_NAMES = ("lm_head", "embed_out", "output")


class StoredEmbeddings:
    """A model's stored input embedding and LM head. Only the rows that are used are read."""

    def __init__(self, directory: Path, config: Any, tokenizer: Any) -> None:
        self.directory = directory
        self.config = config
        self.tokenizer = tokenizer
        self.size: int = config.get_text_config().vocab_size
        self.added_ids = sorted(tokenizer.added_tokens_decoder)

    @cached_property
    def matrices(self) -> list[torch.Tensor]:
        """The matrices with a row for each token: the input embedding first, the LM head last."""
        context = f"cannot read the weights in {self.directory}"
        with translate_errors(context, "Download them again."):
            tensors = load_stored_tensors(self.directory)
        names = [name for name, t in tensors.items() if t.ndim == 2 and len(t) == self.size]
        input_names = [name for name in names if name.split(".")[-2] in INPUT_NAMES]
        head_names = [name for name in names if name.split(".")[-2] in HEAD_NAMES]
        return [tensors[name] for name in input_names[:1] + head_names[:1]]

    def find_unusable_ids(self) -> list[int]:
        """Return the added tokens with no embedding, or one of zeros, whose gradient is NaN."""
        missing_ids = [index for index in self.added_ids if index >= self.size]
        if not self.matrices:
            return missing_ids
        embedding = self.matrices[0]
        sampled_rows = embedding[:: max(self.size // 1024, 1)].float()
        min_norm = MIN_TRAINED_NORM * sampled_rows.norm(dim=1).quantile(0.75)
        stop_ids = read_stop_ids(self.directory, self.config)
        candidates = [i for i in self.added_ids if i < self.size and i not in stop_ids]
        is_zero = embedding[candidates].float().norm(dim=1) <= min_norm
        return list(compress(candidates, is_zero.tolist())) + missing_ids

    def was_never_target(self, token_id: int) -> bool:
        """Tokens that were never a target all got the same gradient, so their rows are alike.

        The model then cannot raise one's logit without the others', and a short run never stops.
        """
        if token_id in self.find_unusable_ids():
            return True
        if not self.matrices:
            return False
        padding_ids = range(len(self.tokenizer), self.size)
        other_ids = [i for i in (*self.added_ids, *padding_ids) if i != token_id and i < self.size]
        head = self.matrices[-1]
        similarities = F.cosine_similarity(head[other_ids].float(), head[token_id].float()[None])
        return bool((similarities > MAX_TRAINED_SIMILARITY).any())

    def write_repaired_model(self, tokenizer: Any, tokenizer_path: Path, destination: Path) -> None:
        """Copy the model, with a distinct row near the mean for each unusable token."""
        with translate_errors(f"cannot load the model in {self.directory}"):
            model = load_model(self.directory, self.config, dtype="auto")
        if len(self.tokenizer) > self.size:
            model.resize_token_embeddings(
                len(self.tokenizer), VOCAB_SIZE_MULTIPLE, mean_resizing=False
            )
        generator = torch.Generator().manual_seed(0)
        unusable_ids = self.find_unusable_ids()
        for module in (model.get_input_embeddings(), model.get_output_embeddings()):
            matrix = module.weight.data
            sampled_rows = matrix[: self.size : max(self.size // 4096, 1)].float()
            sampled_rows = sampled_rows[sampled_rows.any(dim=1)]
            mean = sampled_rows.mean(dim=0)
            noise = torch.randn(len(unusable_ids), matrix.shape[1], generator=generator)
            matrix[self.size :] = mean
            matrix[unusable_ids] = (mean + 0.5 * sampled_rows.std(dim=0) * noise).to(matrix.dtype)
        with create_directory_atomically(destination) as directory:
            model.save_pretrained(directory)
            write_tokenizer(tokenizer, tokenizer_path, directory)
