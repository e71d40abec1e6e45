"""The patches in extras/edits, each compared with a plain PyTorch loop through a resume."""

import copy
import json
import random

import pytest
import torch
from support.extras import (
    ROWS,
    SCHEDULE,
    STEP_COUNT,
    assert_same_logits,
    create_settings,
    run_with_resume,
)
from support.harness import (
    Layout,
    assert_same_run,
    get_error_message,
    include_if_all,
    replace_code,
    run_chapter,
)
from support.toys import (
    build_adamw,
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    train_reference,
    write_jsonl,
)
from transformers import AutoTokenizer

from llm_ladder import patches

# The rank counts before and after the resume.
each_resume = pytest.mark.parametrize("ranks", [(2, 1), *include_if_all((1, 2), (2, 2))], ids=str)
# The LM head then sees five targets at a time.
SMALL_CHUNKS = ("size, losses = get_loss_chunk_size(", "size, losses = 5 or get_loss_chunk_size(")


@pytest.fixture
def model(toy_model):
    return toy_model(tie_word_embeddings=False)


def run_edit(name, ranks, out, **settings):
    return run_with_resume(Layout(name, ranks[0]), out, Layout(name, ranks[1]), **settings)


def assert_matches_reference(job, model, rows=ROWS, **oracle):
    expected, trained = train_reference(model, rows, STEP_COUNT, **SCHEDULE, **oracle)
    assert_same_run(job.metrics, expected)
    assert_same_logits(load_exported_model(job.out / "model"), trained)
    return trained


def build_frozen_optimizer(model, lr):
    for module in (model.model.embed_tokens, *model.model.layers[:2]):
        module.requires_grad_(False)
    return build_adamw(model, lr)


def build_nadam(model, lr):
    groups = [
        {"params": [p], "lr": 10 * lr}
        if "embed" in name
        else {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)}
        for name, p in model.named_parameters()
    ]
    return torch.optim.NAdam(groups, lr, betas=(0.9, 0.95), decoupled_weight_decay=True)


ORACLES = {
    "z-loss": {"extra": lambda logits: 1e-4 * logits.logsumexp(-1).square().sum()},
    "frozen-layers": {"optimizer": build_frozen_optimizer},
    "optimizer": {"optimizer": build_nadam, "shares": [0.5, 1, 1, 1, 5 / 6, 5 / 12]},
}


def test_every_edit_has_a_test():
    edits = {name for name, patch in patches.find_patches().items() if not patches.is_extra(patch)}
    others = {"samples", "own-dataset", "example-weights", "frozen-teacher", "early-stopping"}
    assert edits == {*ORACLES, *others}


@each_resume
@pytest.mark.parametrize("name", ORACLES)
def test_edit_matches_a_plain_loop(name, ranks, model, out):
    job = run_edit(name, ranks, out, **create_settings(model))
    assert_matches_reference(job, model, **ORACLES[name])


@each_resume
def test_samples_are_the_trained_models_and_leave_the_run_unchanged(ranks, model, out):
    job = run_edit("samples", ranks, out, **create_settings(model, eval_every=2))
    trained = assert_matches_reference(job, model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = trained.generate(torch.tensor([tokenizer.encode("The")]), max_new_tokens=24)
    text = tokenizer.decode(ids[0], skip_special_tokens=True)
    assert job.metrics[-1]["sample"] == text
    assert repr(text) in job.output


@each_resume
def test_own_dataset_gives_both_the_training_and_the_validation_rows(ranks, model, out):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def create_row(a, b):
        prompt, answer = tokenizer.encode(f"{a}+{b}="), tokenizer.encode(f"{a + b}</s>")
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    # Of these 13 pairs, (0, 0) is for validation, and the others make up each step's batch.
    edit = replace_code(("range(100) for b in range(100)", "range(13) for b in range(1)"))
    job = run_edit("own-dataset", ranks, out, edit=edit, model=model, **SCHEDULE)
    rows = [create_row(a, 0) for a in range(1, 13)]
    expected, trained = train_reference(model, rows, STEP_COUNT, **SCHEDULE)
    expected[-1]["eval_loss"] = compute_reference_loss(trained, [create_row(0, 0)]).item()
    assert_same_run(job.metrics, expected)


def weigh_each_example(weights):
    """Return train_reference's `optimizer`, which also scales the loss of each forward pass."""

    def build_optimizer(model, lr):
        def scale_loss(module, inputs, options, output):
            if "labels" in options:
                output.loss = output.loss * weights[tuple(options["input_ids"][0].tolist())]

        model.register_forward_hook(scale_loss, with_kwargs=True)
        return build_adamw(model, lr)

    return build_optimizer


@each_resume
def test_example_weights_stay_floats(ranks, model, out):
    generator = random.Random(0)
    rows = [row | {"weight": generator.uniform(0, 2)} for row in create_packed_rows(12, 0, 1)]
    settings = create_settings(model, rows, edit=replace_code(SMALL_CHUNKS))
    job = run_edit("example-weights", ranks, out, **settings)
    weights = {tuple(row["input_ids"]): row["weight"] for row in rows}
    assert_matches_reference(job, model, rows, optimizer=weigh_each_example(weights))


def test_example_weights_rejects_data_without_them(out):
    assert 'a "weight"' in get_error_message(Layout("example-weights", 1), out)


def add_teacher(model, lr):
    teacher = copy.deepcopy(model).requires_grad_(False)

    def add_divergence(module, inputs, options, output):
        if "labels" in options:
            has_target = options["labels"][:, 1:] != -100
            expected = teacher(options["input_ids"]).logits[:, :-1][has_target].softmax(-1)
            predicted = output.logits[:, :-1][has_target].softmax(-1)
            output.loss = output.loss + 5 * (expected * (expected / predicted).log()).sum(-1).mean()

    model.register_forward_hook(add_divergence, with_kwargs=True)
    return build_adamw(model, lr)


@each_resume
def test_frozen_teacher_keeps_its_weights_through_a_resume(ranks, model, out):
    settings = create_settings(model, kl_weight=5, edit=replace_code(SMALL_CHUNKS))
    job = run_edit("frozen-teacher", ranks, out, **settings)
    assert_matches_reference(job, model, optimizer=add_teacher)


@each_resume
def test_early_stopping_exports_the_average_under_the_step_that_it_reached(ranks, model, out):
    """Training makes this validation target ever less likely, so step 2 has the best loss."""
    rows = [dict.fromkeys(["input_ids", "labels"], [3 + n] + [50] * 9) for n in range(12)]
    eval_rows = [{"input_ids": [50, 50, 60], "labels": [-100, -100, 60]}]
    eval_data = write_jsonl(out.parent / "validation.jsonl", eval_rows)
    schedule = {"lr": 1e-2, "warmup_steps": 20, "max_grad_norm": 0.5}
    settings = create_settings(model, rows, eval_data=eval_data, max_steps=20, **schedule)
    settings |= {"eval_every": 2, "max_stale_evals": 2, "ema_decay": 0.75}
    job = run_edit("early-stopping", ranks, out, **settings)

    history = []

    def build_optimizer(model, lr):
        optimizer = build_adamw(model, lr)
        optimizer.register_step_post_hook(
            lambda *_: history.append(copy.deepcopy(model.state_dict()))
        )
        return optimizer

    shares = [step / 20 for step in range(1, 7)]
    expected, trained = train_reference(
        model, rows, 20, **schedule, optimizer=build_optimizer, shares=shares
    )
    expected[-1]["eval_loss"] = compute_reference_loss(trained, eval_rows).item()
    assert_same_run(job.metrics, expected)
    # Four steps are averaged evenly, and each later one takes a quarter.
    factors = [0.25 * 0.75**2] * 4 + [0.25 * 0.75, 0.25]
    pairs = list(zip(factors, history, strict=True))
    trained.load_state_dict({k: sum(f * state[k] for f, state in pairs) for k in history[0]})
    assert len(run_chapter(Layout("early-stopping", 1), out, **settings).metrics) == 6
    assert_same_logits(load_exported_model(out / "model"), trained)
    assert json.loads((out / "model/training.json").read_text()) == {"step": 6}
    assert job.checkpoints[-1] == "step-000006"
