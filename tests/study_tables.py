"""The tables of docs/studies.md and docs/challenge.md, from however many rows docs/results holds.

As a script, draw docs/findings.png.
"""

from pathlib import Path

import pandas as pd

from webvision_nb.challenge.challenge import challenge_tables, summarise_ingredients, summarise_leaderboard
from webvision_nb.challenge.entries import BALANCED, PLAIN
from webvision_nb.challenge.findings import (
    FROZEN_SETS,
    PRETRAINED_SIDE,
    SCRATCH_SIDE,
    show_findings,
    side_gains,
    stored_findings,
)
from webvision_nb.core.study import stored_results
from webvision_nb.studies.clam import clam_claims, clam_comparisons, summarise_clam
from webvision_nb.studies.tricks import summarise_tricks

# Each study's file, and the columns that tell its runs apart.
FILES = {
    "tricks_cifar10": ["arm", "seed"],
    "tricks_cifar10n_worst": ["arm", "seed"],
    "transfer_bccd_camvid": ["backbone"],
    "clam_cifar10": ["arm", "seed"],
    "flickr10_challenge": ["name", "seed"],
}


def figures(values, digits=1, scale=1):
    return ["" if pd.isna(value) else f"{scale * value:.{digits}f}" for value in values]


def percent(values):
    return figures(values, scale=100)


def changes(table, digits=1, scale=100):
    def show(gain, low, high):
        gain, low, high = (
            f"{scale * x:+.{digits}f}".replace("-", "−") if pd.notna(x) else "" for x in (gain, low, high)
        )
        return f"{gain} ({low} to {high})" if low else gain

    return [show(*row) for row in table[["gain", "low", "high"]].to_numpy()]


def from_file(name, columns):
    """A function for the table that `columns` makes of a file's rows."""

    def table():
        runs = stored_results(name)
        shown = pd.DataFrame(columns(runs) if len(runs) else {})
        return shown.astype(str) if len(shown) else pd.DataFrame({"Result": ["not measured"]})

    return table


def progress():
    rows = []
    for name, key in FILES.items():
        runs = stored_results(name)
        machines = "; ".join(runs["hardware"].unique()) if len(runs) else ""
        rows.append([f"`{name}.csv`", str(len(runs.drop_duplicates(key))), machines])
    return pd.DataFrame(rows, columns=["File", "Finished runs", "Hardware"])


def tricks(runs):
    summary = summarise_tricks(runs)
    return {
        "Arm": summary["arm"],
        "Seeds": summary["seeds"],
        "MFLOPs": figures(summary["MFLOPs"]),
        "Top-1": percent(summary["top1"]),
        "Gain": changes(summary),
        "Verdict": summary["verdict"],
    }


def transfer(runs):
    titles = {"top1": "CIFAR-10 top-1", "map": "BCCD VOC07 mAP"}
    titles |= {"pixel_accuracy": "CamVid pixel accuracy", "miou": "CamVid mIoU"}
    return {"Backbone": runs["backbone"]} | {title: percent(runs[name]) for name, title in titles.items()}


def clam(runs):
    summary = summarise_clam(runs)
    filtered = summary.reindex(columns=["found", "precision"])
    return {
        "Noise": summary["arm"],
        "Seeds": summary["seeds"],
        "Training, given labels": percent(summary["train_given"]),
        "Training, true labels": percent(summary["train_true"]),
        "Validation": percent(summary["validation"]),
        "Validation loss": figures(summary["validation_loss"], 2),
        "Filter: found": percent(filtered["found"]),
        "Filter: precision": percent(filtered["precision"]),
    }


def clam_changes(runs):
    found = clam_comparisons(runs)
    accuracy, loss = (found[found["measure"] == name] for name in ("validation", "validation_loss"))
    return {
        "Arm": accuracy["arm"],
        "Against": accuracy["against"],
        "Validation accuracy": changes(accuracy),
        "Validation loss": changes(loss, 2, 1),
    }


def leaderboard(runs):
    summary = summarise_leaderboard(challenge_tables(runs).leaderboard)
    return {
        "Entry": summary["entry"],
        "Seeds": summary["seeds"],
        "Models": summary["models"],
        "Top-1": percent(summary["top1_class"]),
        "Top-5": percent(summary["top5_class"]),
        "Against balanced": changes(summary),
        "Verdict": summary["verdict"],
        "Published top-5": figures(summary["published_top5"], 2, 100),
    }


def ingredients(runs):
    summary = summarise_ingredients(challenge_tables(runs).ingredients)
    if summary.empty:
        return {}
    return {
        "Ingredient": summary["ingredient"],
        "Against": summary["against"].replace({PLAIN: "plain", BALANCED: "balanced"}),
        "Seeds": summary["seeds"],
        "Change": changes(summary),
        "Verdict": summary["verdict"],
    }


def findings():
    stored, shown = stored_findings(), {}
    for side, title in {SCRATCH_SIDE: "From scratch", PRETRAINED_SIDE: "Pretrained"}.items():
        gains = side_gains(stored, side)
        shown |= {"Method": gains.index.tolist(), title: changes(gains), f"{title}: verdict": gains["verdict"].tolist()}
    return pd.DataFrame(shown)


def findings_by_set():
    stored, shown = stored_findings(), {}
    for data in FROZEN_SETS:
        gains = side_gains(stored[stored["data"] == data], PRETRAINED_SIDE)
        cells = zip(changes(gains), gains["verdict"], strict=True)
        shown["Method"] = gains.index.tolist()
        shown[f"`{data}`"] = [f"**{text}**" if found in ("helps", "hurts") else text or found for text, found in cells]
    return pd.DataFrame(shown)


def frozen_controls():
    rows = []
    for name in [*FROZEN_SETS, "flickr10_scratch"]:
        if len(runs := stored_results(f"frozen_{name}")):
            control, machines = runs[runs["method"] == "control"], "; ".join(runs["hardware"].unique())
            accuracy, seeds = percent([control["top1_class"].mean()])[0], str(runs["seed"].nunique())
            rows.append([f"`frozen_{name}.csv`", f"{control['rows'].iloc[0]:,.0f}", accuracy, seeds, machines])
    return pd.DataFrame(rows, columns=["File", "Training rows", "Control", "Seeds", "Hardware"])


TABLES = {
    "findings": findings,
    "findings_by_set": findings_by_set,
    "frozen_controls": frozen_controls,
    "studies_progress": progress,
    "tricks": from_file("tricks_cifar10", tricks),
    "tricks_noisy": from_file("tricks_cifar10n_worst", tricks),
    "transfer": from_file("transfer_bccd_camvid", transfer),
    "clam": from_file("clam_cifar10", clam),
    "clam_changes": from_file("clam_cifar10", clam_changes),
    "clam_claims": from_file("clam_cifar10", lambda runs: clam_claims(runs).rename(columns=str.capitalize)),
    "leaderboard": from_file("flickr10_challenge", leaderboard),
    "ingredients": from_file("flickr10_challenge", ingredients),
}

if __name__ == "__main__":
    show_findings(file=Path(__file__).resolve().parent.parent / "docs/findings.png")
