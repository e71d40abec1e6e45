"""Write the script of each patch and tested combination into a directory, for `make lint`."""

import argparse
import re
from pathlib import Path

from llm_ladder import patches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="it must not exist yet")
    directory = parser.parse_args().directory
    directory.mkdir(parents=True)
    for name in (*patches.find_patches(), *patches.TESTED_COMBINATIONS):
        source = patches.build_patched_source(*patches.resolve_patches(name))
        module_name = re.sub(r"\W", "_", name)
        (directory / f"with_{module_name}.py").write_text(source)


if __name__ == "__main__":
    main()
