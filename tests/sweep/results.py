"""The sweep's results: results.jsonl has a line for each family."""

import json
from pathlib import Path

RESULTS_FILE = Path(__file__).with_name("results.jsonl")


def read_results():
    lines = RESULTS_FILE.read_text().splitlines() if RESULTS_FILE.exists() else []
    records = [json.loads(line) for line in lines]
    return {record["family"]: record["cases"] for record in records}


def write_result(family, cases):
    results = read_results() | {family: cases}
    lines = [json.dumps({"family": name, "cases": results[name]}) for name in sorted(results)]
    temporary_file = RESULTS_FILE.with_suffix(".tmp")
    temporary_file.write_text("\n".join(lines) + "\n")
    temporary_file.replace(RESULTS_FILE)


def is_complete(cases):
    """A family that trains lacks its FSDP and LoRA cases after a sweep with --quick."""
    return cases.get("01") != "ok" or "04" in cases


def list_failures(cases):
    return [f"{name}: {result}" for name, result in cases.items() if result.startswith("FAILED")]
