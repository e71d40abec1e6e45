"""Generates the tables of docs/models.md from the sweep's results."""

import re
from collections import defaultdict

from support.harness import ROOT

from sweep.results import read_results

PAGE = ROOT / "docs/models.md"
GENERATED_PART = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.DOTALL)
OPTIONAL_CASES = {"Packed sequences": "01 packed", "From scratch": "01 from scratch"}
OPTIONAL_CASES |= {"FSDP": "04", "LoRA": "lora"}


def format_cell(result):
    return {"ok": "yes", None: "not swept"}.get(result, "no")


def format_rows(header, families_by_cells):
    yield f"| {' | '.join(header)} | Count | `model_type` |"
    yield f"|{'---|' * len(header)}--:|---|"
    for cells, families in sorted(families_by_cells.items(), key=lambda item: -len(item[1])):
        yield f"| {' | '.join(cells)} | {len(families)} | {', '.join(families)} |"


def format_tables(results):
    trained, refused = defaultdict(list), defaultdict(list)
    for family, cases in results.items():
        if cases.get("01") == "ok":
            cells = [format_cell(cases.get(name)) for name in OPTIONAL_CASES.values()]
            trained[tuple(cells)].append(family)
        else:
            refused[(cases.get("01", "").removeprefix("refused: "),)].append(family)
    unbuilt = [family for family, cases in results.items() if "not built" in cases]
    lines = [*format_rows(list(OPTIONAL_CASES), trained), ""]
    lines += [*format_rows(["Refused with"], refused), ""]
    lines += [
        f"Swept with a config but no weights, since none could be built: {', '.join(unbuilt)}."
    ]
    return "\n".join(lines) + "\n"


def generate_page():
    return GENERATED_PART.sub(lambda match: format_tables(read_results()), PAGE.read_text())


def update_page():
    PAGE.write_text(generate_page())
