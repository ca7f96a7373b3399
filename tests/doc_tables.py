"""The docs' measured tables, made from docs/results. As a script, write them into the pages."""

import re
from pathlib import Path

import pandas as pd
from study_tables import TABLES as STUDY_TABLES

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def results(name):
    table = pd.read_csv(ROOT / f"docs/results/{name}.csv")
    assert table["hardware"].nunique() == 1, f"{name}.csv mixes machines. Delete it, and measure every row on one."
    return table


def by_method(name, cell, columns, where=lambda rows: True):
    """A row for each data set, and a column for each method."""
    lines = []
    for data, rows in results(name).groupby("data", sort=False):
        rows = rows.set_index("method")
        if where(rows.loc["webvision_nb"]):
            cells = {title: cell(rows.loc[method]) if method in rows.index else "" for method, title in columns.items()}
            lines.append({"Data": f"`{data}`", **cells})
    return pd.DataFrame(lines)


def number(value, form):
    return "" if pd.isna(value) else format(value, form).replace("-", "−")


def accuracy(row):
    return number(100 * row["top1_class"], ".1f")


def accuracy_and_lead(row):
    if row.name == "webvision_nb":
        return f"**{accuracy(row)}**"
    return f"{accuracy(row)} ({number(100 * row['low'], '+.1f')} to {number(100 * row['high'], '+.1f')})"


def with_interval(measure):
    def cell(row):
        value, low, high = (number(row[measure + end], ".3f") for end in ("", "_low", "_high"))
        return f"{value} ({low} to {high})" if value and row.name == "webvision_nb" else value

    return cell


OURS = {"webvision_nb": "webvision_nb"}
CLASSIFIERS = OURS | {"zero-shot": "Zero-shot", "probe": "Best probe", "cleanlab, then a probe": "After cleanlab"}
FILTERS = OURS | {"zero-shot": "Zero-shot", "cleanlab": "cleanlab"}


def is_large(row):
    return row["wrong"] > 0 and row["wrong"] + row["right"] > 1000


def calibration():
    rows = results("quality").query("method == 'webvision_nb' and wrong > 0 and wrong + right > 1000")
    return pd.DataFrame([{"": "Mean gap", **{f"`{r.data}`": f"{r.calibration:.3f}" for r in rows.itertuples()}}])


def counts(row):
    lost = f"{row['lost']:.0f} of {row['right']:.0f} lost"
    return f"{row['caught']:.0f} of {row['wrong']:.0f} caught, {lost}" if row["wrong"] else lost


def left_out():
    table = results("constants")
    shown = {"Left out": "`" + table["set"].str.split("/").str[-1] + "`"}
    forms = {"auroc": ("AUROC", ".3f"), "f1": ("F1", ".3f"), "dropped": ("Not kept", ".1%")}
    forms["top1_class"] = ("Accuracy by class", ".1%")
    return pd.DataFrame(
        shown | {title: [number(v, form) for v in table[name]] for name, (title, form) in forms.items()}
    )


def speed(name="speed"):
    rows = results(name).dropna(subset="ratio").query("peer != 'our step alone'")
    rows = rows[~rows["benchmark"].isin(["whole run", "run again with 5% more"])]
    shown = {"Benchmark": rows["benchmark"], "Data": "`" + rows["data"] + "`", "Peer": rows["peer"]}
    rates = {"Ours, a second": rows["ours_per_second"], "Peer's": rows["peer_per_second"], "Ratio": rows["ratio"]}
    return pd.DataFrame(shown | {title: values.map("{:,.1f}".format) for title, values in rates.items()})


def scale():
    table = results("scale")
    found = table.filter(regex="f1|recall").apply(
        lambda row: ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in row.dropna().items()), axis=1
    )
    shown = {"Step": "`" + table["step"] + "`", "Rows": table["rows"].map("{:,}".format)}
    shown |= {"Classes": table["classes"].map("{:,}".format), "Seconds": table["seconds"].map("{:,.1f}".format)}
    return pd.DataFrame(shown | {"GB": table["peak_gb"].map("{:.1f}".format), "Found": found})


def review():
    names = {"without learning": "Without learning", "cleanlab's order": "cleanlab's order"}
    lines = []
    for (data, budget), rows in results("review").groupby(["data", "budget"], sort=False):
        rows = rows.set_index("method")
        line = {"Data": f"`{data}`", "Stopped after": budget, "Wrong verdicts": rows["wrong_before"]["webvision_nb"]}
        for method, title in (OURS | names | {"cleanlab alone": "cleanlab alone"}).items():
            row = rows.loc[method]
            line[title] = f"{row['removed']:.0%}" + (f" of {row['wrong_before']}" if "alone" in method else "")
        shown = rows["shown"][["webvision_nb", "cleanlab's order"]]
        lines.append(line | {"Pictures shown: ours, cleanlab's": ", ".join(map(str, shown))})
    return pd.DataFrame(lines)


def review_speed():
    table = results("review_speed")
    seconds = table.pivot(index="step", columns="rows", values="seconds").reindex(table["step"].unique())
    return seconds.map("{:.2f}".format).rename(columns="{:,} rows".format).reset_index(names="Seconds to")


def models():
    table, lines = results("models"), []
    for name, title in (("head, cleaned", "The default"), ("small head, taught", "`--small`")):
        rows = table[table["candidate"] == name]
        costs = {"MB": f"{rows['megabytes'].median():.0f}", "Pictures a second": f"{rows['per_second'].median():.0f}"}
        lines.append({"Model": title, **costs, **{f"`{row['data']}`": accuracy(row) for _, row in rows.iterrows()}})
    return pd.DataFrame(lines)


def known():
    table = results("known")
    kinds = table["label"].eq("food").map({True: "food", False: "other classes"})
    kinds = "`" + table["pictures"] + "`, " + kinds.mask(table["taught"], "a class of the model")
    table["pictures"] = kinds.mask(table["pictures"] == "own", "its own test rows")
    table = table.groupby(["data", "pictures"], sort=False)[["rows", "known"]].sum().reset_index()
    shown = {
        "Model": "`" + table["data"] + "`",
        "Pictures": table["pictures"],
        "Rows": table["rows"].map("{:,}".format),
    }
    return pd.DataFrame(shown | {"Accepted as known": (table["known"] / table["rows"]).map("{:.1%}".format)})


def waiting():
    rows = results("speed").query("benchmark in ['whole run', 'run again with 5% more']")
    lines = []
    for data, (first, again) in ((data, [row for _, row in found.iterrows()]) for data, found in rows.groupby("data")):
        line = {
            "Data": f"`{data}`",
            "`webvision run` against the script": first["note"],
            "Ratio": f"{first['ratio']:.1f}",
        }
        lines.append(line | {"Again with 5% more": again["note"]})
    return pd.DataFrame(lines)


TABLES = STUDY_TABLES | {
    "headline": lambda: by_method("recipe", accuracy, CLASSIFIERS),
    "recipe": lambda: by_method(
        "recipe", accuracy_and_lead, CLASSIFIERS | {"ours without cleaning": "Ours without cleaning"}
    ),
    "auroc": lambda: by_method(
        "quality",
        with_interval("auroc"),
        FILTERS | {"MiniLM cosine alone": "MiniLM alone", "our best signal": "Our best signal"},
        is_large,
    ),
    "f1": lambda: by_method("quality", with_interval("f1"), FILTERS, is_large),
    "calibration": calibration,
    "small": lambda: by_method("quality", counts, FILTERS, lambda row: 0 < row["wrong"] + row["right"] <= 1000),
    "dropped": lambda: by_method(
        "quality", lambda row: f"{row['dropped']:.1%}", FILTERS, lambda row: not row["wrong"] + row["right"]
    ),
    "left_out": left_out,
    "review": review,
    "review_speed": review_speed,
    "speed": speed,
    "gpu_speed": lambda: speed("gpu/speed"),
    "waiting": waiting,
    "models": models,
    "known": known,
    "scale": scale,
}


def filled(text):
    def block(found):
        table = TABLES[found[2]]()
        lines = [list(table.columns), ["---"] * table.shape[1], *table.to_numpy().tolist()]
        return found[1] + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines) + found[3]

    return BLOCK.sub(block, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text()))
