"""The chart in the docs."""

import matplotlib.pyplot as plt


def draw(rows, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankwise", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 4.2), layout="constrained")
    names = [row.name for row in rows]
    axes.barh(names, [row.ratio for row in rows], color="#3b76af", label="measured")
    axes.scatter([row.target for row in rows], names, marker="|", s=200, color="#d1495b", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("times as fast as the best peer, at two ranks")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
