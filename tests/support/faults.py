"""Faults to inject into a job: as a `prelude`, or through `inject_fault` in a fresh interpreter."""

from pathlib import Path
from tempfile import mkdtemp

# Stale memory can happen to hold the right values. This fills torch.empty with NaN.
UNSET_IS_NAN = "import torch; torch.use_deterministic_algorithms(True)"

# Rank 0 opens metrics.jsonl once a step. A delay there keeps a toy run from ending too soon.
STEP_DELAY = """
import os, sys, time
def delay_step(event, arguments):
    if event == "open" and str(arguments[0]).endswith("metrics.jsonl") and os.path.exists({gate!r}):
        time.sleep({seconds})
sys.addaudithook(delay_step)
"""

# Every rank seeds torch before each micro-batch.
STEP_HOOK = """
import os, time, torch
def injected_fault(seed, real=torch.manual_seed):
    if os.environ.get("RANK") == "{rank}" and os.path.exists({gate!r}):
        {action}
    return real(seed)
torch.manual_seed = injected_fault
"""


def slow_down_steps(gate, seconds=0.3):
    """Return a prelude that delays each step for as long as the file `gate` exists."""
    gate.touch()
    return STEP_DELAY.format(gate=str(gate), seconds=seconds)


def run_in_step(rank, action, gate):
    """Return a prelude in which `rank` runs `action` in each micro-batch, if `gate` exists."""
    return STEP_HOOK.format(rank=rank, action=action, gate=str(gate))


def inject_fault(code):
    """Return the environment in which every new interpreter runs `code` first."""
    directory = Path(mkdtemp())
    (directory / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": str(directory)}
