"""`metrics.csv` and `loss.png`."""

import csv
from pathlib import Path

from lightning_byoc.sagemaker.log_lines import printed_name, printed_value

Row = dict[str, float]


def write_table(rows: list[Row], folder: Path) -> None:
    names = list(dict.fromkeys(["epoch", "step", *(name for row in rows for name in row)]))
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(printed_name, names))
        writer.writerows([printed_value(row[name]) if name in row else "" for name in names] for row in rows)


def draw_curves(rows: list[Row], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    # Fixed margins, because a computed layout draws the figure twice.
    axes = figure.add_axes((0.13, 0.12, 0.85, 0.83))
    rows = [row for row in rows if "step" in row]
    for name in dict.fromkeys(name for row in rows for name in row if "loss" in name.lower()):
        points = [(row["step"], row[name]) for row in rows if name in row]
        axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=name.replace("$", r"\$"))
    if axes.lines:
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(folder / "loss.png", dpi=120)
