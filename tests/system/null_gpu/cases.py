"""What is run: a chapter in some layout, on some kind of GPU."""

from dataclasses import dataclass
from pathlib import Path

from device import Machine
from jobs import ROOT

# A job takes STEPS steps, and evaluates and saves after every PERIOD. The last three steps do
# neither, and come after the ten in which DDP waits for the GPU to time itself.
STEPS = 16
PERIOD = 4


@dataclass(frozen=True)
class Case:
    chapter: str
    gpus: int
    flags: str = ""
    sm: int = 90
    packed: bool = False
    tied: bool = False
    family: str = "llama"
    head_dim: int = 64

    def __str__(self) -> str:
        traits = [name for name in ("packed", "tied") if getattr(self, name)]
        layout = f"{self.chapter}x{self.gpus}{self.flags.replace(' ', '')}"
        return "-".join([layout, f"{self.family}-{self.head_dim}", *traits, f"sm{self.sm}"])

    @property
    def script(self) -> Path:
        return next(ROOT.glob(f"{self.chapter}-*/train_llm.py"))

    @property
    def machine(self) -> Machine:
        return Machine(gpus=self.gpus, sm=self.sm)

    @property
    def batch_size(self) -> int:
        """Enough sequences for each rank to accumulate, and to fill each pipeline."""
        return 4 * self.gpus // (2 if "--tp 2" in self.flags else 1)
