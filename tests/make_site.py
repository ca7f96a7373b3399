"""Render the notebooks, the docs and an API reference into _site with Quarto, and check every link."""

import ast
import inspect
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import yaml
from notebook_tools import ALL, NBS

import webvision_nb

ROOT = NBS.parent
HOME = "nbs/00_index"
GET_QUARTO = (
    "`make site` needs Quarto. Get it from https://quarto.org/docs/get-started/, "
    "or with `conda install -c conda-forge quarto`, and put `quarto` on the PATH."
)


def for_readers(notebook, fold_all):
    """Without nbdev's directives, which Quarto would take for its own options, and with the imports folded away."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.source = re.sub(r"^#\| (export|default_exp).*\n?", "", cell.source, flags=re.MULTILINE)
            statements = ast.parse(cell.source).body
            if statements and all(isinstance(one, ast.Import | ast.ImportFrom) for one in statements):
                cell.source = f"#| code-fold: true\n#| code-summary: Imports\n{cell.source}"
            elif fold_all:
                cell.source = f"#| code-fold: true\n{cell.source}"
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip()]
    return notebook


def signature(function):
    """As the source has it, with a parameter on each line."""
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.body, definition.decorator_list = [ast.Expr(ast.Constant(...))], []
    command = [sys.executable, "-m", "ruff", "format", "--isolated", "-"]
    text = subprocess.run(command, input=ast.unparse(definition), capture_output=True, text=True, check=True).stdout
    return f"```python\n{text.strip().removesuffix(': ...')}\n```"


def docstring(thing):
    """As Markdown. A section such as `Args:` becomes a heading in bold, and each of its names an item."""
    lines, section = [], ""
    for line in (inspect.getdoc(thing) or "").splitlines():
        if heading := re.fullmatch(r"(Args|Attributes|Returns|Raises):", line):
            section, line = heading[1], f"**{heading[1]}**\n"
        elif section != "Returns":
            line = re.sub(r"^    ([*\w, ]+): ", r"- `\1`: ", line)
        lines.append(line.strip() if section else line)
    return "\n".join(lines)


def api_reference():
    """Every name that `import webvision_nb` offers, with a link to the notebook that defines it."""
    homes = {found[1]: path for path in ALL if (found := re.search(r"#\| default_exp ([\w.]+)", path.read_text()))}
    parts = ["# API reference", webvision_nb.__doc__.partition("\n")[0], "```python\nimport webvision_nb as wv\n```"]
    for name in webvision_nb.__all__:
        thing = getattr(webvision_nb, name)
        home = homes[thing.__module__.removeprefix("webvision_nb.")].relative_to(ROOT)
        parts += [f"## {name}", f"Defined in [{home.relative_to('nbs').with_suffix('')}](../{home.as_posix()})."]
        if not inspect.isclass(thing):
            parts += [signature(thing), docstring(thing)]
            continue
        parts.append(docstring(thing))
        for key, member in vars(thing).items():
            if inspect.isfunction(member) and member.__doc__ and not key.startswith("_"):
                parts += [f"### {name}.{key}", signature(member), docstring(member)]
    return "\n\n".join(parts) + "\n"


def sidebar():
    """The stages with their parts, then the shared notebooks, then the docs."""

    def entry(path):
        page = {"href": path.relative_to(ROOT).as_posix()}
        parts = [{"href": one.relative_to(ROOT).as_posix()} for one in ALL if one.parent == path.with_suffix("")]
        return page | {"section": path.stem, "contents": parts} if parts else page | {"text": path.stem}

    def section(title, pages):
        return {"section": title, "contents": [{"href": page.relative_to(ROOT).as_posix()} for page in pages]}

    top = [path for path in ALL if path.parent == NBS]
    return [
        *(entry(path) for path in top if path.name[0].isdigit()),
        section("core", [path for path in ALL if path.parent.name == "core"]),
        section("The command", [path for path in top if not path.name[0].isdigit()]),
        section("Docs", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "CHANGELOG.md"]),
        {"href": "docs/api.md"},
    ]


def gather(folder):
    """Copy the pages into a Quarto project. They keep their places, so their links hold."""
    shutil.copytree(ROOT / "docs", folder / "docs", ignore=shutil.ignore_patterns("_quarto.yml", ".*"))
    for name in ("README.md", "CHANGELOG.md", "webvision_nb/assets/LICENSE.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for path in ALL:
        (folder / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        notebook = for_readers(nbformat.read(path, 4), fold_all=path == ROOT / f"{HOME}.ipynb")
        nbformat.write(notebook, folder / path.relative_to(ROOT))
    (folder / "docs/api.md").write_text(api_reference(), encoding="utf-8")
    for page in folder.rglob("*.md"):  # Quarto takes a notebook's title from its first heading, but not a page's
        title, _, text = page.read_text(encoding="utf-8").partition("\n")
        page.write_text(f"---\n{yaml.safe_dump({'title': title.removeprefix('# ')})}---\n{text}", encoding="utf-8")
    settings = yaml.safe_load((ROOT / "docs/_quarto.yml").read_text())
    settings["project"]["render"] = ["README.md", "CHANGELOG.md", "docs/*.md", "nbs/**/*.ipynb"]
    settings["website"]["sidebar"]["contents"] = sidebar()
    (folder / "_quarto.yml").write_text(yaml.safe_dump(settings))


class Page(HTMLParser):
    """The addresses that a page points to, and the ids that it offers."""

    def __init__(self, path):
        super().__init__()
        self.links, self.ids = set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.links |= {value for name, value in attrs if name in ("href", "src") and value}
        self.ids |= {value for name, value in attrs if name == "id"}


def broken_links(site):
    """Links within the site that lead to no file, or to no place in it."""
    pages, broken = {path.resolve(): Page(path) for path in site.rglob("*.html")}, []
    for path, page in pages.items():
        for link in sorted(page.links):
            address = urlsplit(link)
            if address.scheme or address.netloc:
                continue
            target = (path.parent / unquote(address.path)).resolve() if address.path else path
            lacks_place = address.fragment and target in pages and unquote(address.fragment) not in pages[target].ids
            if not target.exists() or lacks_place:
                broken.append(f"{path.relative_to(site.resolve()).as_posix()}: {link}")
    return broken


def main():
    if not shutil.which("quarto"):
        sys.exit(GET_QUARTO)
    site = ROOT / "_site"
    with tempfile.TemporaryDirectory() as scratch:
        gather(Path(scratch))
        if subprocess.run(["quarto", "render"], cwd=scratch).returncode:
            sys.exit("Quarto could not render the site. Its message is above.")
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(Path(scratch, "_site"), site)
    (site / "index.html").write_text(f'<meta http-equiv="refresh" content="0; url={HOME}.html">\n')
    if broken := broken_links(site):
        sys.exit("\n".join(["These links lead nowhere:", *broken]))
    print("Every link within the site works. Open _site/index.html.")


if __name__ == "__main__":
    main()
