"""Download a model's safetensors, config and tokenizer into the Hugging Face cache.

Run it once where all nodes share HF_HOME, or else on each. Run it again after an interruption:
finished files are kept. No rented GPU need wait for this.
"""

import argparse
import shutil
import sys
from pathlib import Path

from huggingface_hub import constants, errors, snapshot_download

# Llama's repositories hold a second, larger copy of the weights in original/.
FILES = {
    "allow_patterns": [
        "*.safetensors",
        "*.json",
        "*.jinja",
        "*.txt",
        "*.model",
        "*.tiktoken",
        "LICENSE*",
        "NOTICE*",
    ],
    "ignore_patterns": ["*/*", "consolidated*"],
}


def download_model(model: str) -> None:
    files = snapshot_download(model, dry_run=True, **FILES)  # type: ignore[call-overload]
    if not any(file.filename.endswith(".safetensors") for file in files):
        sys.exit(f"error: {model} has no safetensors weights.")
    cache = Path(constants.HF_HUB_CACHE)
    cache.mkdir(parents=True, exist_ok=True)
    required_gb = sum(file.file_size for file in files if file.will_download) / 1e9
    free_gb = shutil.disk_usage(cache).free / 1e9
    if required_gb > free_gb:
        sys.exit(
            f"error: {model} needs {required_gb:,.1f} GB more, and {cache} has {free_gb:,.1f} GB "
            "free. Set HF_HOME to a larger disk."
        )
    print(f"{required_gb:,.1f} GB to download", flush=True)
    print(f"{model} is in {snapshot_download(model, **FILES)}")  # type: ignore[call-overload]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="meta-llama/Llama-3.1-405B", help="Hub id")
    model = parser.parse_args().model
    try:
        download_model(model)
    except Exception as error:
        causes = error, error.__cause__
        if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
            sys.exit(
                f"error: {model} is gated. Accept its licence on its page of the Hugging Face Hub, "
                "wait for the approval, then run `hf auth login` with that account."
            )
        reason = str(causes[1] or error).strip().partition("\n")[0]
        sys.exit(f"error: cannot download {model} ({reason}). Check the name, then run this again.")


if __name__ == "__main__":
    main()
