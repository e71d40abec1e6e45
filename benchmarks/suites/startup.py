"""A whole toy run through launch.sh, beside one import of the script's libraries."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.processes import Command, Figures, measure_command
from benchmarks.scripts import get_chapter_script
from benchmarks.suite import RELEASED, Case, Suite, SuiteContext
from benchmarks.tables import format_variant_columns

# Under another name than __main__, a script only imports and defines.
IMPORT_SCRIPT = "import runpy, sys; runpy.run_path(sys.argv[1])"
TOY_FLAGS = ["--max-steps", 3]


def measure_import(script: Path, run_index: int) -> Figures:
    return measure_command([sys.executable, "-c", IMPORT_SCRIPT, script])


def measure_launch(context: SuiteContext, script: Path, flags: Command, run_index: int) -> Figures:
    """The user's own cache holds the tokenized text, as it does after the first run."""
    with context.create_directory() as out:
        return measure_command([script.with_name("launch.sh"), *flags, "--out", out])


def create_cases(context: SuiteContext) -> Iterator[Case]:
    for number, name in {1: "01", 4: "04, two ranks"}.items():
        script = get_chapter_script(number)
        variants = {
            "Imports": partial(measure_import, script),
            "`--help`": partial(measure_launch, context, script, ["--help"]),
            "Toy run": partial(measure_launch, context, script, TOY_FLAGS),
        }
        if context.args.released:
            released_script = get_chapter_script(number, context.args.released)
            variants[RELEASED] = partial(measure_launch, context, released_script, TOY_FLAGS)
        yield Case(name, dict(variants))


SUITE = Suite(create_cases, partial(format_variant_columns, "Chapter", ("seconds",)))
