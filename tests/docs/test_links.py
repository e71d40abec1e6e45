"""No Markdown file in the repository has a dead relative link or anchor."""

import re
from collections import Counter
from urllib.parse import unquote

import pytest
from support.harness import ROOT

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.M | re.S)
# Inline links and images, reference definitions, and HTML attributes.
LINK = re.compile(r"""(?:\]\(|^\[[^\]]+\]: +|<\w+ [^>]*?(?:src|href)=")([^\s)"]+)""", re.M)
SOURCE_DIRECTORIES = ["0*", "benchmarks", "docs", "extras", "llm_ladder", "scripts", "tests"]
PAGES = sorted(
    page
    for pattern in ["*.md", *(f"{name}/**/*.md" for name in [*SOURCE_DIRECTORIES, ".github"])]
    for page in ROOT.glob(pattern)
)


def list_anchors(page):
    """Return the anchors that GitHub gives the headings. It numbers repeated ones from 1."""
    anchors = []
    counts = Counter()
    for heading in re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.M):
        text = re.sub(r"\]\(.*?\)", "", heading.strip())
        anchor = re.sub(r"[^\w -]", "", text).lower().replace(" ", "-")
        anchors.append(f"{anchor}-{counts[anchor]}" if counts[anchor] else anchor)
        counts[anchor] += 1
    return anchors


def list_dead_links(page):
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK.sub("", page.read_text()))
    dead_links = []
    for link in LINK.findall(prose):
        if re.match(r"\w+:", link):  # An absolute URL.
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if target.is_dir() and anchor:
            target /= "README.md"
        has_headings = target.suffix == ".md"  # Other files have line anchors, such as #L10.
        if not target.exists() or (anchor and has_headings and anchor not in list_anchors(target)):
            dead_links.append(link)
    return dead_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page_has_no_dead_link(page):
    assert list_dead_links(page) == []


def test_dead_files_and_anchors_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The `--out` flag\n## A\n## A\n```sh\n# comment\n```\n")
    valid_links = ["other.md", "other.md#the---out-flag", "other.md#a-1", "#top", "https://a.b/c"]
    dead_links = ["missing.md", "other.md#comment", "other.md#a-2", "#missing"]
    lines = ["# Top", *(f"[`text`]({link})" for link in valid_links + dead_links)]
    lines += ['<img alt="" src="missing.svg">', "[name]: gone.md", "`[code](not-a-link)`"]
    (tmp_path / "page.md").write_text("\n".join(lines))
    assert list_dead_links(tmp_path / "page.md") == [*dead_links, "missing.svg", "gone.md"]
