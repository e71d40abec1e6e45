"""A sample of the sweep over all model families, and its committed results."""

import pytest
from support.harness import include_if_all
from sweep.cases import run_family
from sweep.models import ALL_FAMILIES
from sweep.results import list_failures, read_results
from sweep.table import PAGE, generate_page

# One family for each rule: packed attention, a mask, no packing, experts, and each refusal
SAMPLE = ["gpt2", "gpt_neo", "mamba", "mixtral", "xlnet", "gemma3_text/bidirectional", "gemma3n"]
SAMPLE += include_if_all("llama", "qwen3_5", "gemma3", "gemma2", "cohere", "afmoe", "bert")


@pytest.mark.parametrize("family", SAMPLE)
def test_family_gives_its_committed_results(family, tmp_path):
    assert run_family(family, tmp_path / "family") == read_results()[family]


def test_committed_results_cover_all_families_without_a_failure():
    results = read_results()
    assert list(results) == ALL_FAMILIES, "transformers has other families now: run `make sweep`"
    assert {family: cases for family, cases in results.items() if list_failures(cases)} == {}


def test_models_page_matches_the_committed_results():
    assert "<!-- sweep -->" in PAGE.read_text()
    assert PAGE.read_text() == generate_page(), "run `make sweep`"
