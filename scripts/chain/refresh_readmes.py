"""Fill the READMEs with code from their lessons, and check that every hunk is explained.

A marker names top-level functions and classes above the utilities; `top` stands for all lines
outside those, and needs no marker. The fenced block after a marker is this script's to rewrite.

    <!-- code: main World.name -->    the definitions, or single methods, as they stand
    <!-- diff: init_world World -->   how they differ from the previous chapter
    <!-- file: launch.sbatch -->      a whole file from the README's directory
"""

import argparse
import ast
import difflib
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from llm_ladder import patches

from . import ROOT, list_chapters

MARKER = re.compile(r"^<!-- (code|diff|file): ([\w .]+) -->\n(?:```\w*\n.*?^```\n)?", re.M | re.S)
type Definitions = dict[str, list[str]]


def parse_definitions(source: str) -> Definitions:
    """Return the lines of each top-level definition in the lesson, and the rest under `top`."""
    source = source.partition(patches.UTILITIES_MARKER)[0]
    lines = source.splitlines()
    definitions = {}
    used_indices = set[int]()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            start = min(part.lineno for part in [node, *node.decorator_list]) - 1
            definitions[node.name] = lines[start : node.end_lineno]
            used_indices.update(range(start, start + len(definitions[node.name])))
    top = [line for index, line in enumerate(lines) if index not in used_indices and line]
    return definitions | {"top": top}


def parse_methods(definitions: Definitions) -> Definitions:
    """Return the dedented lines of each method of the classes in `definitions`, as Class.method."""
    methods: Definitions = {}
    for name, lines in definitions.items():
        if any(line.startswith("class ") for line in lines):
            body = [line for line in lines if not line.startswith(("class ", "@"))]
            members = parse_definitions(textwrap.dedent("\n".join(body)))
            methods |= {f"{name}.{member}": code for member, code in members.items()}
    return methods


def format_diff(name: str, old: Definitions, new: Definitions) -> str:
    context = 0 if name == "top" else 1
    diff = difflib.unified_diff(old.get(name, []), new.get(name, []), n=context, lineterm="")
    lines = ["@@" if line.startswith("@@") else line.rstrip() for line in list(diff)[3:]]
    heading = [f"@@ {name} @@"] if name in old and name in new else []
    return "\n".join(heading + lines)


def refresh_readme(readme: Path, old: Definitions, new: Definitions) -> tuple[str, list[str]]:
    """Return the README's text with current code, and the errors that need a manual edit."""
    text = readme.read_text()
    changed = [name for name in old | new if old and old.get(name) != new.get(name)]
    files = [path.name for path in readme.parent.iterdir()]
    code = new | parse_methods(new)
    valid_names = {"code": list(code), "diff": changed, "file": files}
    errors = []
    shown = {"top"}
    shown_methods = set[str]()

    def format_block(marker: re.Match[str]) -> str:
        kind = marker[1]
        previous_line = text[: marker.start()].rstrip().rpartition("\n")[2]
        if not previous_line or previous_line.startswith(("```", "#", "<!--")):
            errors.append(f"no paragraph above '{marker[2]}' explains it")
        names = []
        for name in marker[2].split():
            if name in valid_names[kind]:
                names.append(name)
            else:
                errors.append(f"there is no {kind} for {name}")
        if kind == "file":
            body = "bash\n" + "".join(readme.with_name(name).read_text() for name in names)
        elif kind == "code":
            shown_methods.update(names)
            body = "python\n" + "\n\n\n".join("\n".join(code[name]) for name in names)
        else:
            shown.update(names)
            body = "diff\n" + "\n".join(format_diff(name, old, new) for name in names)
        return f"<!-- {kind}: {marker[2]} -->\n```{body.rstrip()}\n```\n"

    refreshed = MARKER.sub(format_block, text)
    for name in new.keys() - old.keys():  # A new class may be shown one method at a time.
        methods = parse_methods({name: new[name]}).keys() - {f"{name}.top"}
        if methods and methods <= shown_methods:
            shown.add(name)
    errors += [f"the change to {name} has no explanation" for name in changed if name not in shown]
    return refreshed, errors


def list_directories() -> list[Path]:
    """Return each chapter, and each extra that has a patch of its own name."""
    extras = [path.parent for path in sorted(ROOT.glob("extras/*/*.patch")) if is_main_patch(path)]
    return [*list_chapters(), *extras]


def is_main_patch(patch: Path) -> bool:
    return patch.stem == patch.parent.name


def read_sources(directory: Path) -> tuple[str, str]:
    """Return the script that the directory's README starts from, and the one that it explains."""
    chapters = list_chapters()
    if directory in chapters:
        scripts = ["", *((chapter / "train_llm.py").read_text() for chapter in chapters)]
        index = chapters.index(directory)
        return scripts[index], scripts[index + 1]
    patch = directory / f"{directory.name}.patch"
    source = (ROOT / patches.get_base_chapter(patch) / "train_llm.py").read_text()
    patched = patches.apply_patch(patch, patches.read_base_source(patch, source))
    for required in patches.list_required_patches(patch):
        if required.parent.name != patch.stem:  # Another README explains it.
            source = patches.apply_patch(required, source)
    return source, patched


def update_directory(directory: Path, check_only: bool) -> Iterator[str]:
    """Rewrite the directory's README unless `check_only` is set, and yield its errors."""
    readme = directory / "README.md"
    old_source, new_source = read_sources(directory)
    old = parse_definitions(old_source) if old_source else {}
    text, errors = refresh_readme(readme, old, parse_definitions(new_source))
    yield from errors
    if not check_only:
        readme.write_text(text)
    elif text != readme.read_text():
        yield "its code is stale; run `make readmes`"


def main() -> None:
    directories = {str(path.relative_to(ROOT)): path for path in list_directories()}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", choices=directories, help="default: all")
    parser.add_argument("--check", action="store_true", help="write nothing; fail if stale")
    args = parser.parse_args()
    report = [
        f"{name}/README.md: {error}"
        for name in args.names or directories
        for error in update_directory(directories[name], args.check)
    ]
    sys.exit("\n".join(report) or 0)


if __name__ == "__main__":
    main()
