"""Run notebooks for the tests. As a script, refresh the outputs that they are committed with."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill

NBS = Path(__file__).resolve().parent.parent / "nbs"
ALL = sorted([*NBS.glob("*.ipynb"), *NBS.glob("[!.]*/*.ipynb")])

# What a stage prints while its user waits.
PROGRESS = re.compile(r"^(Training .+(, preset \w+|, seed \d+)|\w+ on the backbone \S+)\.\n", re.MULTILINE)


def is_stage(path):
    return any("parameters" in cell.metadata.get("tags", []) for cell in nbformat.read(path, 4).cells)


def execute(path, folder, **parameters):
    """Run a notebook in `folder`, and return it with its outputs."""
    return papermill.execute_notebook(path, Path(folder) / "out.ipynb", parameters, cwd=str(folder), progress_bar=False)


def printed(notebook):
    return "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", []))


def worth_keeping(outputs):
    """Without progress lines, widgets and stderr, where bars and warnings go. Neighbouring texts are joined."""
    kept = []
    for out in outputs:
        if out.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in out.get("data", {}):
            continue
        if out.output_type != "stream":
            kept.append(out)
        elif text := PROGRESS.sub("", out.text):
            before = kept.pop().text if kept and kept[-1].output_type == "stream" else ""
            kept.append(nbformat.v4.new_output("stream", name="stdout", text=before + text))
    return kept


def refresh(path, folder):
    notebook = nbformat.read(path, 4)
    for cell, done in zip(notebook.cells, execute(path, folder).cells, strict=True):
        if cell.cell_type == "code":
            cell.outputs = worth_keeping(done.outputs)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)
    for path in [Path(name).resolve() for name in sys.argv[1:]] or ALL:
        print(path.relative_to(NBS), flush=True)
        # A folder each, or a stage would pick up the models of the stages before it.
        with tempfile.TemporaryDirectory() as scratch:
            refresh(path, scratch)
