"""Draws the table in README.md as solved.png."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

HERE = Path(__file__).parent

rows = [line for line in (HERE / "README.md").read_text().splitlines() if re.match(r"\| \d+ clues", line)]
clues, solved, low, high, _, _, published = np.array([re.findall(r"[\d.]+", row) for row in rows], float).T
figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
axes.errorbar(clues, solved, [solved - low, high - solved], marker="o", capsize=4, label="Ours: 0.14M, within 10 steps")
axes.plot(clues, published, "s--", label="Published: 29M, other puzzles")
axes.set(xlabel="Clues", ylabel="Solved (%)", xticks=clues, ylim=(0, 100))
axes.legend(loc="lower right")
figure.savefig(HERE / "solved.png", dpi=130)
