"""Runs one family through the scripts. A result is "ok", an error line, or starts with "FAILED"."""

import random
import re
from copy import deepcopy
from functools import partial

import peft
import torch
import transformers
from support.faults import UNSET_IS_NAN
from support.harness import SINGLE, Layout, assert_same_run, start_chapter
from support.toys import compute_reference_loss, read_stored_tensors, save_tokenizer, write_jsonl

from sweep import oracle
from sweep.models import create_family_config, save_family_model

FSDP, ONE_FSDP_RANK, LORA = Layout("04-fsdp", 2), Layout("04-fsdp", 1), Layout("lora", 1)
EXAMPLE_LENGTHS = [[13, 8, 11], [21, 7], [32], [3, 12]]
# These are refused although a checkpoint of their decoder alone is causal.
ENCODER_DECODER_FAMILIES = ("bert-generation", "blt", "marian", "pegasus", "prophetnet")
LEARNING_RATE, MAX_GRAD_NORM = 1e-3, 0.5
WEIGHT_DECAY = 100  # A step takes a tenth off each decayed weight, so a wrong role is visible.
# Each B starts at zero, where Adam turns the rounding of a tiny gradient into a whole step.
LORA_SETTINGS = {"lr": 3e-4, "weight_decay": 0, "max_steps": 1}


def create_example(length, generator):
    input_ids = generator.choices(range(3, 300), k=length)
    labels = [token if generator.random() < 0.8 else -100 for token in input_ids]
    return {"input_ids": input_ids, "labels": labels}


def pack_examples(examples):
    row = {"input_ids": [], "labels": [], "position_ids": []}
    for example in examples:
        row["input_ids"] += example["input_ids"]
        row["labels"] += example["labels"]
        row["position_ids"] += range(len(example["input_ids"]))
    return row


GENERATOR = random.Random(0)
GROUPS = [[create_example(length, GENERATOR) for length in row] for row in EXAMPLE_LENGTHS]
# Each step takes all rows, so both forms of the data give the same run.
PACKED_ROWS = [pack_examples(group) for group in GROUPS]
UNPACKED_ROWS = [example for group in GROUPS for example in group]


def train_reference(model, step_count, learning_rate=LEARNING_RATE, weight_decay=WEIGHT_DECAY):
    """Train `model` in place with plain AdamW on its own loss, and return the metrics."""
    matrix_names = oracle.find_matrix_names(model)
    groups = [
        {"params": [weight], "weight_decay": weight_decay * (name in matrix_names)}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), eps=1e-8)
    loss_function = oracle.get_loss_function(model)
    metrics = []
    for step in range(1, step_count + 1):
        loss = compute_reference_loss(loss_function, UNPACKED_ROWS)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM).item()
        optimizer.step()
        optimizer.zero_grad()
        metrics.append({"step": step, "loss": loss.item(), "grad_norm": norm, "lr": learning_rate})
    return metrics


def load_reference(directory):
    model, missing_names = oracle.load_model(directory, attn_implementation="eager")
    assert not missing_names, f"{directory.name} lacks {min(missing_names)}"
    return model


def assert_same_logits(model, expected_model):
    logits, expected = (oracle.compute_logits(m.eval()) for m in (model, expected_model))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def assert_same_distribution(model, config):
    """Compare each weight with the one that from_config initializes, within sampling error."""
    torch.manual_seed(0)
    expected_weights = dict(type(model)._from_config(config).named_parameters())
    for name, weight in model.named_parameters():
        expected = expected_weights[name]
        spread = expected.std(correction=0).item()
        tolerance = 8 * spread / weight.numel() ** 0.5 + 1e-6
        if weight.numel() >= 16 or (weight.numel() > 1 and not spread):
            assert abs(weight.mean() - expected.mean()) <= tolerance, f"the mean of {name}"
            assert abs(weight.std(correction=0) - spread) <= tolerance, f"the spread of {name}"


class FamilyCases:
    """The runs of one family whose toy model is in `directory`/source."""

    def __init__(self, directory):
        self.directory, self.source = directory, directory / "source"
        self.job_count = 0

    def start_job(self, layout, rows, **settings):
        self.job_count += 1
        data = write_jsonl(self.directory.parent / f"{len(rows)}-rows.jsonl", rows)
        defaults = {"model": self.source, "data": data, "eval_fraction": 0, "max_steps": 2}
        defaults |= {"global_batch_size": len(rows), "micro_batch_size": len(rows) // 2}
        defaults |= {"lr": LEARNING_RATE, "warmup_steps": 1, "weight_decay": WEIGHT_DECAY}
        defaults |= {"max_grad_norm": MAX_GRAD_NORM, "prelude": UNSET_IS_NAN}
        return start_chapter(
            layout, self.directory / f"run-{self.job_count}", **defaults | settings
        )

    def run_case(self, layout, rows, check, refusal=None, **settings):
        """`refusal` is the pattern of the expected error, if this case must be refused."""
        job = self.start_job(layout, rows, **settings)
        try:
            if job.wait() == 0:
                assert not refusal, f"it was not refused with '{refusal}'"
                check(job)
                return "ok"
            crash = re.search(
                r'File "[^"]*?([^/"]*", line .*\n(?:    .*\n)*\w+: .*\n.*)', job.output
            )
            assert 'train_llm.py", line' not in job.output, crash and crash[1]
            message = job.get_error_message()
            assert refusal and re.search(refusal, message), message
            return f"refused: {re.search(refusal, message)[0]}"
        except Exception as error:
            return f"FAILED: {' '.join(str(error).split())[:300]}"

    def run_refused(self, refusal, **settings):
        """All scripts share the code that refuses a model, so one of them is enough."""
        return {"01": self.run_case(SINGLE, UNPACKED_ROWS, None, refusal, **settings)}

    def run_trainable(self, is_quick):
        self.trained = load_reference(self.source)
        can_pack = oracle.separates_examples(oracle.load_model(self.source)[0])
        self.expected = train_reference(self.trained, 2)
        rows, other_rows = (PACKED_ROWS, UNPACKED_ROWS) if can_pack else (UNPACKED_ROWS,) * 2
        packing_refusal = None if can_pack else "would mix packed examples"
        lora_refusal = None if oracle.declares_blocks(self.trained) else "finds no linear layer"
        results = {
            "01": self.run_case(SINGLE, UNPACKED_ROWS, self.check_training),
            "01 packed": self.run_case(SINGLE, PACKED_ROWS, self.check_training, packing_refusal),
        }
        is_uninitialized = oracle.has_uninitialized_matrix(load_reference(self.source))
        refusal = "cannot initialize" if is_uninitialized else None
        refusal = "does not balance experts" if oracle.has_experts(self.trained) else refusal
        run_new = partial(self.run_case, refusal=refusal, from_scratch=True, lr=0, max_steps=1)
        self.initial_tensors = None
        results["01 from scratch"] = run_new(SINGLE, rows, self.check_initialization)
        if is_quick:
            return results
        fsdp_refusal = "share weights" if oracle.has_tied_layers(self.trained) else None
        lora_refusal = fsdp_refusal or lora_refusal
        run_new = partial(run_new, refusal=refusal or fsdp_refusal)
        results["04"] = self.run_case(FSDP, rows, self.check_training, fsdp_refusal)
        results["lora"] = self.run_case(LORA, rows, self.check_lora, lora_refusal, **LORA_SETTINGS)
        results["04 from scratch"] = run_new(ONE_FSDP_RANK, other_rows, self.check_initialization)
        return results

    def check_training(self, job):
        assert_same_run(job.metrics, self.expected)
        self.check_export(job, self.trained)

    def check_export(self, job, expected_model):
        names, expected = (read_stored_tensors(d).keys() for d in (job.out / "model", self.source))
        assert names == expected, f"the export differs in {min(names ^ expected)}"
        assert_same_logits(load_reference(job.out / "model"), expected_model)

    def check_initialization(self, job):
        """At a learning rate of 0 the export has the initial weights, in every layout the same."""
        model = load_reference(job.out / "model")
        tensors = read_stored_tensors(job.out / "model")
        torch.testing.assert_close(tensors, self.initial_tensors or tensors, atol=0, rtol=0)
        self.initial_tensors = tensors
        assert_same_distribution(model, model.config)
        assert_same_run(job.metrics, train_reference(model, 1, learning_rate=0))

    def check_lora(self, job):
        """The first step changes only each B, so the export with B = 0 is the initial adapter."""
        options = {"model_id": job.out / "adapter", "is_trainable": True}
        exported = peft.PeftModel.from_pretrained(load_reference(self.source), **options)
        trained = deepcopy(exported).get_base_model()
        for name, weight in trained.named_parameters():
            if "lora_B" in name:
                weight.data.zero_()
        assert_same_run(
            job.metrics, train_reference(trained, 1, LORA_SETTINGS["lr"], weight_decay=0)
        )
        assert_same_logits(exported.get_base_model(), trained)
        self.check_export(job, trained)


def find_refusal(source):
    """Return the pattern of the error that this model must get, or None if it must train."""
    model, missing_names = oracle.load_model(source, attn_implementation="eager")
    if missing_names:  # The causal-LM class cannot load the family's own checkpoints.
        return "is missing, or has another shape"
    config_class = type(model.config)
    is_encoder = config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_encoder |= model.config.model_type in ENCODER_DECODER_FAMILIES
    try:
        models = model, oracle.load_model(source)[0]  # With eager and with default attention
        is_refused = is_encoder or any(map(oracle.sees_later_tokens, models))
    except ValueError:  # A draft head takes another model's hidden states, not tokens.
        is_refused = True
    return "not a causal, decoder-only model" if is_refused else None


def run_family(family, directory, is_quick=False):
    """Return the result of each case, or of chapter 01's if `is_quick`. `directory` must be new."""
    cases = FamilyCases(directory)
    try:
        save_family_model(family, cases.source)
    except (ImportError, AttributeError) as error:
        # transformers cannot build it here. Given its config, a script must say so in one line.
        create_family_config(family).save_pretrained(cases.source)
        save_tokenizer(cases.source)
        results = cases.run_refused(
            "Multiple valid text configs|requires the \\w+ library", from_scratch=True
        )
        return results | {"not built": " ".join(str(error).split())[:60]}
    refusal = find_refusal(cases.source)
    return cases.run_refused(refusal) if refusal else cases.run_trainable(is_quick)
