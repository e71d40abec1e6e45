"""The GPU path, compared with the CPU's run. Skipped without a GPU."""

import os
import subprocess
import sys

import pytest
from conftest import GPUS
from support.harness import CHAPTERS, ROOT, assert_same_run, run_chapter

pytestmark = pytest.mark.cuda
VISIBLE_GPUS = ",".join(map(str, range(8))) if GPUS == "all" else GPUS
each_chapter = pytest.mark.parametrize("layout", CHAPTERS, ids=str)


@pytest.fixture(scope="module")
def gpu_count():
    program = "import torch; print(torch.cuda.device_count())"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS}
    return int(subprocess.check_output([sys.executable, "-c", program], env=env))


@pytest.fixture
def gpu_settings(layout, gpu_count):
    if not gpu_count:
        pytest.skip("needs a GPU")
    if gpu_count < layout.ranks and layout.chapter == "02-ddp":
        pytest.skip("chapter 02 gives each rank the GPU of its own number")
    shared = {"PYTHONPATH": str(ROOT / "benchmarks/shared_gpu")} if gpu_count < layout.ranks else {}
    return {"cold": True, "env": {"CUDA_VISIBLE_DEVICES": VISIBLE_GPUS} | shared}


@each_chapter
def test_fp32_matches_the_cpu_also_after_a_resume(layout, gpu_settings, chapter_01, uneven, out):
    run_chapter(layout, out, stop_at_step=3, **gpu_settings, **uneven)
    job = run_chapter(layout, out, **gpu_settings, **uneven)
    assert "cuda" in job.output
    assert_same_run(job.metrics, chapter_01(**uneven).metrics)


@pytest.mark.parametrize("layout", CHAPTERS[6:], ids=str)
def test_offload_with_one_micro_batch_matches_the_cpu(
    layout, gpu_settings, chapter_01, uneven, out
):
    """Then the gradient norm is computed on the GPU, before the gradients are copied."""
    job = run_chapter(layout, out, micro_batch_size=6, **gpu_settings, **uneven)
    assert_same_run(job.metrics, chapter_01(**uneven).metrics)


@each_chapter
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_compiled_16_bit_run_stays_close_to_the_cpu(
    layout, precision, gpu_settings, chapter_01, uneven, out
):
    job = run_chapter(
        layout,
        out,
        precision=precision,
        no_compile=None,
        compile=True,
        lr=3e-4,
        **gpu_settings,
        **uneven,
    )
    assert_same_run(job.metrics, chapter_01(lr=3e-4, **uneven).metrics, tolerance=3e-2)


@each_chapter
@pytest.mark.parametrize("head_dim", [64, 128])
def test_flash_attention_on_packed_sequences_matches_the_cpu(
    layout, head_dim, gpu_settings, chapter_01, toy_model, uneven, out
):
    settings = uneven | {"model": toy_model(head_dim=head_dim), "lr": 3e-4}
    job = run_chapter(
        layout, out, precision="bf16", no_compile=None, compile=True, **gpu_settings, **settings
    )
    assert_same_run(job.metrics, chapter_01(**settings).metrics, tolerance=3e-2)


COMPARE_KERNELS = """
import itertools, types, torch
from train_llm import compute_attention as attention

cu_seqlens = torch.tensor([0, 9, 10, 300, 600], dtype=torch.int32)
torch.manual_seed(0)

def compute_output_and_gradients(attention, tensors, window):
    *inputs, gradient = [t.clone().requires_grad_() for t in tensors]
    mask = types.SimpleNamespace(window=window, lengths=cu_seqlens.diff().tolist())
    mask.cu_seqlens = cu_seqlens.to(gradient.device)
    output, _ = attention(types.SimpleNamespace(is_causal=True), *inputs, mask)
    return output, *torch.autograd.grad(output, inputs, gradient.transpose(1, 2))

cases = [*itertools.product([attention], (16, 64, 80, 128, 256), (0, 5, 200))]
for function, head_dim, window in [*cases, (torch.compile(attention), 128, 5)]:
    tensors = [torch.randn(2, heads, 300, head_dim).bfloat16() for heads in (4, 2, 2, 4)]
    references = compute_output_and_gradients(attention, [t.float() for t in tensors], window)
    results = compute_output_and_gradients(function, [t.cuda() for t in tensors], window)
    for result, expected in zip(results, references):
        assert (result.cpu() - expected).norm() < 0.01 * expected.norm(), (head_dim, window)
"""


@pytest.mark.parametrize("layout", CHAPTERS[:1], ids=str)
def test_varlen_kernel_respects_examples_and_windows(layout, gpu_settings):
    """A toy's loss hardly depends on its attention, so this compares outputs and gradients."""
    command = [sys.executable, "-c", COMPARE_KERNELS]
    subprocess.run(
        command, env=os.environ | gpu_settings["env"], cwd=ROOT / layout.chapter, check=True
    )
