"""Formats results as Markdown tables, and writes them into the docs."""

import re
from pathlib import Path

# The medians of a suite, by the names of the case, the variant and the figure.
type SuiteResults = dict[str, dict[str, dict[str, float]]]


def format_number(value: float) -> str:
    """Keep three significant digits, or all digits of a larger integer part."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_table(headings: list[str], rows: list[list[str]]) -> str:
    """A column is aligned right if each of its cells is empty or a number."""
    alignments = []
    for index in range(len(headings)):
        is_numeric = all(re.fullmatch(r"([\d.,()%/ -]|e-| s)*", row[index]) for row in rows)
        alignments.append("--:" if is_numeric else "---")
    escaped_rows = [[cell.replace("|", r"\|") for cell in row] for row in [headings, *rows]]
    lines = [f"| {' | '.join(row)} |" for row in escaped_rows]
    lines.insert(1, f"|{'|'.join(alignments)}|")
    return "\n".join(lines)


def format_figures(figures: dict[str, float], names: tuple[str, ...]) -> str:
    return " / ".join(format_number(figures[name]) for name in names if name in figures)


def format_variant_columns(case_heading: str, names: tuple[str, ...], results: SuiteResults) -> str:
    """Return a table with a row for each case. A cell has the figures `names` of one variant."""
    variants = list(dict.fromkeys(variant for case in results.values() for variant in case))
    rows = []
    for case_name, case in results.items():
        cells = [format_figures(case.get(variant, {}), names) for variant in variants]
        rows.append([case_name, *cells])
    return format_table([case_heading, *variants], rows)


def format_figure_columns(case_heading: str, names: tuple[str, ...], results: SuiteResults) -> str:
    """Return a table with a row for each variant of each case, and a column for each figure."""
    rows = []
    for case_name, case in results.items():
        for index, (variant, figures) in enumerate(case.items()):
            cells = [format_figures(figures, (name,)) for name in names]
            rows.append([case_name if index == 0 else "", variant, *cells])
    headings = [name[0].upper() + name[1:] for name in names]
    return format_table([case_heading, "Program", *headings], rows)


def replace_generated_text(path: Path, name: str, text: str) -> None:
    """Replace what follows `<!-- benchmark NAME -->`, up to `<!-- end of benchmark -->`."""
    pattern = rf"(<!-- benchmark {name} -->\n).*?(?=<!-- end of benchmark -->)"
    old_content = path.read_text()
    content = re.sub(pattern, lambda match: f"{match[1]}{text}\n", old_content, flags=re.DOTALL)
    if content != old_content:
        path.write_text(content)
