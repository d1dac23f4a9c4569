"""`python -m peers.chart RESULTS_JSON PICTURE`: a panel of bars for each measurement, with the range as a line."""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

COLOURS = {"tokenloom": "#1f6feb", "bare gather and cast": "#dde1e6"}


def draw(results, picture):
    rcParams.update({"font.size": 9, "svg.hashsalt": "field"})
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08, wspace=0.06)
    figure.supxlabel(results["note"], fontsize=8, color="#57606a")
    for axes, (title, bars) in zip(figure.subplots(2, 2).flat, results["panels"].items(), strict=True):
        names = sorted(bars, key=lambda name: bars[name][0], reverse="lower is better" in title)
        longest = max(high for _, _, high in bars.values())
        for place, name in enumerate(names):
            median, low, high = bars[name]
            axes.barh(place, median, 0.68, color=COLOURS.get(name, "#9aa4af"))
            axes.hlines(place, low, high, color="#24292f", linewidth=0.8)
            axes.text(high + longest / 60, place, f"{median:,.{int(median < 100)}f}", va="center")
        axes.set(xlim=(0, longest * 1.15), xticks=[], yticks=range(len(names)), yticklabels=names)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(picture)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
