"""The decisions that the chapters make only on a GPU, checked with stand-ins for one."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.harness import SINGLE, import_chapter
from support.toys import create_config

chapter = import_chapter(SINGLE.chapter)
ATTENTION_LAYER = SimpleNamespace(is_causal=True, num_key_value_groups=2)


class FakeCudaTensor(torch.Tensor):
    is_cuda = True


def create_qkv(dtype):
    torch.manual_seed(0)
    return [torch.randn(2, head_count, 24, 8, dtype=dtype) for head_count in (4, 2, 2)]


def attend_on_gpu(tensors, mask, capability):
    tensors = [tensor.as_subclass(FakeCudaTensor) for tensor in tensors]
    with mock.patch("torch.cuda.get_device_capability", return_value=capability):
        output, _ = chapter.compute_attention(ATTENTION_LAYER, *tensors, mask)
    return output.as_subclass(torch.Tensor)


def attend_as_documented(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, window_size, **options):
    """A query at i sees the keys of its own example from i - left to i + right; -1 is no limit."""
    assert cu_seq_q.dtype == torch.int32 and cu_seq_q.diff().max() <= max_q
    index = torch.arange(len(q))
    example, distance = torch.bucketize(index, cu_seq_q, right=True), index[:, None] - index
    left, right = (len(q) if side == -1 else side for side in window_size)
    mask = (example[:, None] == example) & (distance <= left) & (-distance <= right)
    heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, **options).transpose(0, 1)


@pytest.mark.parametrize("window", [0, 5])
def test_varlen_kernel_is_asked_for_the_same_attention_as_the_cpu_computes(window):
    tensors = create_qkv(torch.half)
    cu_seqlens = torch.tensor([0, 9, 10, 24, 48], dtype=torch.int32)
    mask = SimpleNamespace(cu_seqlens=cu_seqlens, lengths=[9, 1, 14, 24], window=window)
    expected, _ = chapter.compute_attention(ATTENTION_LAYER, *tensors, mask)
    with mock.patch.object(chapter, "varlen_attn", wraps=attend_as_documented) as kernel:
        output = attend_on_gpu(tensors, mask, (8, 0))
    assert kernel.call_count == 1
    torch.testing.assert_close(output, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("capability", "dtype", "repeats_keys"),
    [((8, 9), torch.bfloat16, False), ((9, 0), torch.float, True), ((7, 5), torch.half, True)],
)
def test_shared_keys_are_repeated_without_flash_attention(capability, dtype, repeats_keys):
    tensors = create_qkv(dtype)
    expected, _ = chapter.compute_attention(ATTENTION_LAYER, *tensors, None)
    name = "scaled_dot_product_attention"
    with mock.patch.object(F, name, wraps=getattr(F, name)) as sdpa:
        torch.testing.assert_close(attend_on_gpu(tensors, None, capability), expected)
    assert ("enable_gqa" not in sdpa.call_args.kwargs) == repeats_keys


@pytest.mark.parametrize("head_dim", [8, 32])
def test_mfu_counts_attention_by_head_count_and_head_dim(head_dim):
    config = create_config("qwen3", head_dim=head_dim)
    model = chapter.create_meta_model(config)

    def count_flops(seq_len):
        args = SimpleNamespace(seq_len=seq_len)
        job = SimpleNamespace(text_config=config, template=model, args=args)
        return chapter.count_flops_per_token(model, job)

    assert count_flops(100) - count_flops(0) == 12 * 4 * (4 * head_dim) * 100


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA RTX A1000", None), ("NVIDIA GB200", 2500)],
)
def test_peak_flops_match_whole_words_of_the_device_name(name, tflops, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: name)
    assert chapter.get_peak_flops() == (tflops and tflops * 1e12)
