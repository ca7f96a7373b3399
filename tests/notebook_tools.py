"""Run notebooks for the tests. As a script, refresh the outputs that they are committed with."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill

NBS = Path(__file__).resolve().parent.parent / "nbs"
ALL = sorted([*NBS.glob("*.ipynb"), *NBS.glob("[!.]*/*.ipynb")])


def is_stage(path):
    return any("parameters" in cell.metadata.get("tags", []) for cell in nbformat.read(path, 4).cells)


def execute(path, folder, **parameters):
    """Run a notebook in `folder`, and return it with its outputs."""
    return papermill.execute_notebook(path, Path(folder) / "out.ipynb", parameters, cwd=str(folder), progress_bar=False)


def printed(notebook):
    return "".join(out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", []))


def refresh(path, folder):
    notebook = nbformat.read(path, 4)
    for cell, done in zip(notebook.cells, execute(path, folder).cells, strict=True):
        if cell.cell_type == "code":
            # Progress bars and warnings go to stderr, and hold timings and local paths.
            cell.outputs = [out for out in done.outputs if out.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ.pop("MPLBACKEND", None)
    for path in [Path(name).resolve() for name in sys.argv[1:]] or ALL:
        print(path.relative_to(NBS), flush=True)
        # A folder each, or a stage would pick up the models of the stages before it.
        with tempfile.TemporaryDirectory() as scratch:
            refresh(path, scratch)
