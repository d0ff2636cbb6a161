"""The chart in the docs."""

import statistics

import matplotlib.pyplot as plt


def draw(workloads, path):
    """`workloads` has, for each, the rows of all runs."""
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankwise", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 4.6), layout="constrained")
    for who, offset, color in (("library", -0.2, "#3b76af"), ("expert", 0.2, "#e0a030")):
        ratios = [statistics.median(getattr(row, who) / row.ours for row in rows) for rows in workloads]
        places = [index + offset for index in range(len(workloads))]
        axes.barh(places, ratios, height=0.4, color=color, label=f"against the best {who}")
    axes.set_yticks(range(len(workloads)), [rows[0].name.replace("`", "") for rows in workloads])
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast, at two ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
