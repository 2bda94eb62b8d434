"""Draws the README's table of figures against TRL as a chart: nox -s benchmark -- docs/write_chart.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent


def main() -> None:
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| ([\d.]+)[^|]* \| [^|]+ \|$", readme, re.MULTILINE)[::-1]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rlhf"})
    figure, axes = plt.subplots(figsize=(8, 2.3), layout="constrained")
    bars = axes.barh([work for work, _ in rows], [float(speed) for _, speed in rows])
    axes.bar_label(bars, [f"{speed} times" for _, speed in rows], padding=3)
    axes.axvline(1, color="black", lw=0.8)
    axes.set(title="Speed of a step against TRL, on two AMD CPU cores", xticks=[1], xticklabels=["TRL"], xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "results/speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
