"""Edits of a chapter's main(), as (old, new) pairs for harness.replace_code."""

TRAIN_STEP = "            metrics = train_step(model_loss, optimizer, job)\n"
LOAD_CHECKPOINT = "        load_checkpoint(model, optimizer, extra_state, job)\n"
EXPORT_MODEL = "        export_model(model, job)\n"

# Under --pp, the weights of the other stages are on the meta device.
CREATE_EMA = """\
        weights = {k: p.detach() for k, p in model.named_parameters() if not p.is_meta}
        extra_state |= {f"ema.{name}": weight.clone() for name, weight in weights.items()}
"""
UPDATE_EMA = """\
            for name, weight in weights.items():
                extra_state[f"ema.{name}"].lerp_(weight, 0.5)
"""
COPY_EMA = """\
        for name, weight in weights.items():
            weight.copy_(extra_state[f"ema.{name}"])
"""
# Keeps an exponential moving average of the weights with a decay of 0.5, and exports that.
EXPORT_EMA = [
    (LOAD_CHECKPOINT, CREATE_EMA + LOAD_CHECKPOINT),
    (TRAIN_STEP, TRAIN_STEP + UPDATE_EMA),
    (EXPORT_MODEL, COPY_EMA + EXPORT_MODEL),
]
