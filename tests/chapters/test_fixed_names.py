"""The names that users replace or extend keep their contracts in every chapter."""

import json
import re
from copy import deepcopy

import pytest
import torch
from support.edits import EXPORT_EMA, LOAD_CHECKPOINT, TRAIN_STEP
from support.faults import UNSET_IS_NAN
from support.harness import (
    ALL_CHAPTERS,
    CHAPTERS,
    SINGLE,
    append_code,
    assert_same_run,
    replace_code,
    run_chapter,
)
from support.toys import (
    build_adamw,
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    read_stored_tensors,
    train_reference,
    write_jsonl,
)

SCHEDULE = {"lr": 1e-3, "warmup_steps": 2, "max_grad_norm": 0.5}
TRAIN_ROWS = [row | {"weight": index + 0.25} for index, row in enumerate(create_packed_rows(12))]
EVAL_ROWS = [row | {"weight": 0.5} for row in create_packed_rows(5, seed=3)]
OWN_ROWS_AND_COLUMN = f"""
COLUMNS["weight"] = 0.0

def load_rows(split, job):
    return {TRAIN_ROWS} if split == "train" else {EVAL_ROWS}

def print_weights(module, inputs):
    for batch in inputs[0] if isinstance(inputs[0], list) else inputs:
        print(f"weights: {{batch['weight'][:, 0].tolist()}}\\n", end="", flush=True)

def parallelize(model, job, parallelize=parallelize):
    model_loss = parallelize(model, job)
    model_loss.register_forward_pre_hook(print_weights)
    return model_loss
"""
CREATE_SECOND_MODEL = "        frozen = parallelize(build_model(job).requires_grad_(False), job)\n"
EVALUATE_SECOND_MODEL = "            metrics['frozen_loss'] = evaluate(frozen, job)\n"
LOG_STEP = "            metrics_logger.log_step(metrics)\n"
BREAK_AT_STEP_4 = "            if progress.step == 4:\n                break\n"


def edit_script(source):
    edit_main = replace_code(
        (TRAIN_STEP, TRAIN_STEP + EVALUATE_SECOND_MODEL),
        (LOAD_CHECKPOINT, CREATE_SECOND_MODEL + LOAD_CHECKPOINT),
        (LOG_STEP, LOG_STEP + BREAK_AT_STEP_4),
        *EXPORT_EMA,
    )
    return append_code(OWN_ROWS_AND_COLUMN)(edit_main(source))


@pytest.fixture(scope="module")
def reference(toy_model):
    """The metrics of the first four of six steps, and the model with their averaged weights."""
    averaged = load_exported_model(toy_model())
    snapshots = []

    def build_optimizer(model, lr):
        optimizer = build_adamw(model, lr)
        optimizer.register_step_post_hook(lambda *_: snapshots.append(deepcopy(model.state_dict())))
        return optimizer

    metrics, _ = train_reference(toy_model(), TRAIN_ROWS, 6, **SCHEDULE, optimizer=build_optimizer)
    for snapshot in snapshots[:4]:
        for name, weight in averaged.state_dict().items():
            weight.lerp_(snapshot[name], 0.5)
    return metrics[:4], averaged


@pytest.mark.parametrize(
    "layout", CHAPTERS if ALL_CHAPTERS else [*CHAPTERS[:2], *CHAPTERS[4::2]], ids=str
)
def test_fixed_names_keep_their_contracts_through_a_resume(layout, reference, toy_model, out):
    settings = SCHEDULE | {"model": toy_model(), "edit": edit_script, "prelude": UNSET_IS_NAN}
    settings |= {"data": "not-read.txt", "eval_data": "not-read-either.txt"}
    first_job = run_chapter(layout, out, stop_at_step=2, **settings)
    job = run_chapter(layout, out, **settings)
    expected_metrics, averaged = reference

    # load_rows gives all the data, and COLUMNS keeps the added column's floats.
    assert_same_run(job.metrics, expected_metrics)
    batches = re.findall(r"weights: (.*)", first_job.output)
    weights = {weight for batch in batches for weight in json.loads(batch)} - {0}
    assert weights == {row["weight"] for row in TRAIN_ROWS + EVAL_ROWS}

    # build_model and parallelize give a second model the source's weights, also after a resume.
    source_loss = compute_reference_loss(load_exported_model(toy_model()), EVAL_ROWS).item()
    frozen_losses = [line["frozen_loss"] for line in job.metrics]
    assert frozen_losses == pytest.approx([source_loss] * 4, abs=1e-4)

    # extra_state is restored, and export_model writes the live weights of an unsaved step.
    assert job.checkpoints == ["step-000002"]
    assert json.loads((out / "model/training.json").read_text()) == {"step": 4}
    input_ids = torch.arange(3, 35)[None]
    logits = load_exported_model(out / "model")(input_ids).logits
    torch.testing.assert_close(logits, averaged(input_ids).logits, atol=1e-4, rtol=0)


OWN_MODULE = """
class Recurrent(nn.Module):
    all_tied_weights_keys = {}

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(384, 16), nn.Linear(16, 384)
        self.recurrence = nn.GRU(16, 16, batch_first=True)

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids):
        return self.head(self.recurrence(self.embedding(input_ids))[0])

def build_model(job):
    torch.manual_seed(0)
    return Recurrent()

ModelLoss.run_model = lambda self, batch: self.model(batch["input_ids"])
"""


@pytest.mark.parametrize("layout", [SINGLE, CHAPTERS[3]], ids=str)
def test_own_module_trains_and_is_exported_as_a_plain_state_dict(layout, tmp_path, out):
    input_ids = torch.randint(3, 300, (12, 32), generator=torch.Generator().manual_seed(0))
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in input_ids.tolist()])
    settings = {"data": data, "eval_fraction": 0, "edit": append_code(OWN_MODULE), "max_steps": 2}
    settings |= {"lr": 1e-3, "warmup_steps": 1, "max_grad_norm": 0}
    run_chapter(layout, out, stop_at_step=1, **settings)
    job = run_chapter(layout, out, **settings)

    namespace = {"nn": torch.nn, "torch": torch, "ModelLoss": type("ModelLoss", (), {})}
    exec(OWN_MODULE, namespace)
    model = namespace["build_model"](None)
    optimizer = build_adamw(model, 1e-3)
    for line in job.metrics:
        loss = torch.nn.functional.cross_entropy(model(input_ids)[:, :-1].mT, input_ids[:, 1:])
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        assert [line["loss"], line["grad_norm"]] == pytest.approx(
            [loss.item(), norm.item()], abs=1e-4
        )
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        read_stored_tensors(out / "model"), model.state_dict(), atol=1e-4, rtol=0
    )
    assert not (out / "model/config.json").exists()
