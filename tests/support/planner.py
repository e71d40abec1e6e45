"""Runs `ladder plan` in the test's own process, because most tests ask it several questions."""

import io
import json
import shlex
from contextlib import redirect_stdout

from llm_ladder import cli
from llm_ladder.commands import plan


def get_plan_text(*flags):
    with redirect_stdout(io.StringIO()) as output:
        plan.run(cli.parse_arguments(["plan", *map(str, flags)]))
    return output.getvalue()


def get_plan(*flags):
    return json.loads(get_plan_text("--json", *flags))


def get_script_arguments(command):
    """Return the arguments that a planned command passes to the training script."""
    arguments = shlex.split(command)
    index = next(index for index, text in enumerate(arguments) if text.endswith("/launch.sh"))
    return arguments[index + 1 :]
