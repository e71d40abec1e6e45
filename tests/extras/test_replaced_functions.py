"""The contracts of the functions that users replace, as extras/edits/README.md states them."""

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
    CHAPTERS,
    SINGLE,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    replace_code,
    run_chapter,
    start_chapter,
    start_ladder,
)
from support.toys import load_exported_model, read_stored_tensors, train_reference

FSDP = CHAPTERS[3]

REPLACE_LOSS_MODEL_AND_OPTIMIZER = """
def token_loss(logits, targets):
    loss = F.cross_entropy(logits.float(), targets, reduction="sum")
    return loss + 0.1 * logits.float().logsumexp(dim=-1).square().sum()

def build_model(job, original=build_model):
    model = original(job)
    for module in (model.model.embed_tokens, *model.model.layers[:3]):  # all of a first stage
        module.requires_grad_(False)
    return model

def build_optimizer(model, args):
    groups = [{"params": model.model.layers.parameters()}]
    groups += [{"params": model.model.norm.parameters(), "lr": 5 * args.lr}]
    groups += [{"params": model.lm_head.parameters()}]
    return torch.optim.RMSprop(groups, args.lr, eps=1e-4, momentum=0.5)
"""


def build_rmsprop(model, lr):
    for module in (model.model.embed_tokens, *model.model.layers[:3]):
        module.requires_grad_(False)
    groups = [
        {"params": [p], "lr": 5 * lr if name == "model.norm.weight" else lr}
        for name, p in model.named_parameters()
    ]
    return torch.optim.RMSprop(groups, lr, eps=1e-4, momentum=0.5)


@pytest.mark.parametrize(
    ("layout", "is_tied"),
    [
        (SINGLE, True),
        (CHAPTERS[4], True),
        (CHAPTERS[6], True),
        *include_if_all(*((layout, False) for layout in CHAPTERS)),
        *include_if_all(
            (Layout(CHAPTERS[6].chapter, 4, "--pp 2 --tp 2 --schedule interleaved"), False)
        ),
    ],
    ids=str,
)
@only_if_all
def test_replaced_loss_model_and_optimizer_match_a_plain_loop(layout, is_tied, toy_model, out):
    model = toy_model(tie_word_embeddings=is_tied)
    edit = append_code(REPLACE_LOSS_MODEL_AND_OPTIMIZER)
    job = run_with_resume(layout, out, edit=edit, **create_settings(model))
    oracle = {"optimizer": build_rmsprop, "extra": lambda x: 0.1 * x.logsumexp(-1).square().sum()}
    expected, trained = train_reference(model, ROWS, STEP_COUNT, **SCHEDULE, **oracle)
    assert_same_run(job.metrics, expected)
    assert_same_logits(load_exported_model(out / "model"), trained)


EVERY_OPTIMIZER = """
class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                weight.grad /= count
        super().step()

class Many(torch.optim.Optimizer):
    "Each matrix gets another optimizer, and all share one state."
    def __init__(self, model, args):
        names = "Adadelta Adafactor Adagrad Adam Adamax ASGD Muon NAdam RAdam RMSprop Rprop"
        if "RANK" in os.environ:  # two of them raise an error in torch itself on shards
            names = names.replace("Adafactor", "").replace("Rprop", "")
        kinds = [getattr(torch.optim, name) for name in names.split()]
        kinds += [Counting, partial(torch.optim.SGD, momentum=0.9)]
        matrices = [p for p in model.parameters() if p.ndim == 2]
        self.parts = [kinds[n % len(kinds)]([p], lr=args.lr) for n, p in enumerate(matrices)]
        super().__init__([part.param_groups[0] for part in self.parts], {})
        for part in self.parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self):
        for part in self.parts:
            part.step()

build_optimizer = Many
"""


@pytest.mark.parametrize("layout", [SINGLE, *include_if_all(FSDP)], ids=str)
@only_if_all
def test_every_optimizer_of_torch_resumes_exactly(layout, tmp_path, out):
    edit = append_code(EVERY_OPTIMIZER)
    whole = run_chapter(layout, tmp_path / "whole", edit=edit)
    assert_same_run(run_with_resume(layout, out, edit=edit).metrics, whole.metrics, tolerance=0)
    tensors, expected = (read_stored_tensors(path / "model") for path in (out, whole.out))
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)


def test_resume_rejects_stored_state_that_the_script_lacks(out):
    field = replace_code(("    step: int = 0\n", "    step: int = 0\n    count: int = 0\n"))
    run_chapter(SINGLE, out, stop_at_step=2, edit=field)
    assert "is from an edited script" in get_error_message(SINGLE, out)
    sgd = "def build_optimizer(model, args):\n    return torch.optim.SGD(model.parameters())"
    message = get_error_message(SINGLE, out, edit=lambda source: append_code(sgd)(field(source)))
    assert "and this script differ in optimizer." in message


NEW_HEAD = """
def build_model(job, original=build_model):
    model = original(job)
    model.lm_head.weight = nn.Parameter(torch.zeros(model.lm_head.weight.shape))
    model.config.max_position_embeddings = 99
    return model
"""


def test_values_and_config_from_build_model_reach_the_shards_and_the_export(toy_model, out):
    model = toy_model(tie_word_embeddings=False)
    run_chapter(FSDP, out, model=model, lr=0, max_steps=1, edit=append_code(NEW_HEAD))
    exported = load_exported_model(out / "model")
    assert not exported.lm_head.weight.any()
    assert exported.config.max_position_embeddings == 99
    assert exported.model.norm.weight.equal(read_stored_tensors(model)["model.norm.weight"])


OWN_MODULE = """
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(384, 16), nn.Linear(16, 384)
        self.gru = nn.GRU(16, 16, batch_first=True)

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        return self.head(self.gru(self.embedding(ids))[0])

def build_model(job):
    torch.manual_seed(job.args.seed)
    return Recurrent()

ModelLoss.run_model = lambda self, batch: self.model(batch["input_ids"])
"""


@only_if_all
def test_own_module_resumes_across_chapters_and_generate_rejects_it(tmp_path, out):
    settings = {"edit": append_code(OWN_MODULE), "lr": 0.03}
    whole = run_chapter(SINGLE, tmp_path / "whole", **settings)
    assert whole.metrics[-1]["loss"] < whole.metrics[0]["loss"] - 0.5
    run_chapter(CHAPTERS[1], out, stop_at_step=3, **settings)
    assert_same_run(run_chapter(SINGLE, out, **settings).metrics, whole.metrics)
    modules = {name.partition(".")[0] for name in read_stored_tensors(out / "model")}
    assert modules == {"embedding", "gru", "head"}
    assert not (out / "model/config.json").exists()
    for path in (out / "model", out / "checkpoints/step-000006"):
        assert start_ladder("generate", path, "--prompt", "a").get_error_message()


ASSERT_SHARDS_AFTER_EVALUATION = """
def evaluate(model_loss, job, original=evaluate):
    loss = original(model_loss, job)
    assert all(isinstance(weight, DTensor) for weight in model_loss.parameters())
    return loss
"""


@pytest.mark.parametrize("layout", [CHAPTERS[4], *include_if_all(FSDP)], ids=str)
def test_weights_are_shards_after_evaluation(layout, out):
    job = run_chapter(layout, out, max_steps=1, edit=append_code(ASSERT_SHARDS_AFTER_EVALUATION))
    assert job.metrics[0]["eval_loss"] > 0


@pytest.mark.parametrize("name", ["token_loss", "build_model", "load_rows", "get_training_state"])
def test_bug_in_an_edit_shows_its_own_traceback(name, out):
    job = start_chapter(SINGLE, out, edit=append_code(f"def {name}(*_):\n    return {{}}['typo']"))
    assert job.wait() == 1
    assert f"in {name}\n" in job.output
    assert job.output.endswith("KeyError: 'typo'\n")
