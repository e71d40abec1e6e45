"""Sweep the named families, or all that have no passing result, and update docs/models.md.

Run it with `make sweep`. Each result is saved at once, so an interrupted sweep continues. To start
again, delete results.jsonl.
"""

import argparse
import resource
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import conftest  # noqa: F401  (It makes the environment offline, before any library reads it.)
import transformers

from sweep.cases import run_family
from sweep.models import ALL_FAMILIES
from sweep.results import is_complete, list_failures, read_results, write_result
from sweep.table import update_page

MAX_DATA_BYTES = 8 * 2**30  # The limit of each process, of which the libraries reserve some.


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make sweep", description=__doc__)
    parser.add_argument("families", nargs="*", choices=ALL_FAMILIES, metavar="FAMILY")
    parser.add_argument("--quick", action="store_true", help="run only chapter 01's cases")
    return parser.parse_args()


def list_pending_families(is_quick):
    results = read_results()
    passed = {family for family, cases in results.items() if not list_failures(cases)}
    finished = {family for family in passed if is_quick or is_complete(results[family])}
    return [family for family in ALL_FAMILIES if family not in finished]


def main():
    args = parse_arguments()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failure_count = 0
    for family in args.families or list_pending_families(args.quick):
        directory = Path(tempfile.gettempdir(), family.replace("/", "-"))
        try:
            cases = run_family(family, directory, args.quick)
        except Exception as error:
            cases = {"reference": f"FAILED: {error!r:.300}"}
        shutil.rmtree(directory, ignore_errors=True)
        earlier_cases = read_results().get(family, {}) if args.quick else {}
        write_result(family, cases if list_failures(earlier_cases) else earlier_cases | cases)
        failures = list_failures(cases)
        failure_count += len(failures)
        print(family, *failures or ["passed"], sep="\n    " if failures else " ", flush=True)
    update_page()
    return bool(failure_count)


sys.exit(main())
