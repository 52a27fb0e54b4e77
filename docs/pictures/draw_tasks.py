"""Run the examples of the task pages, and save the figures that they show: python docs/pictures/draw_tasks.py"""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parents[1]
#: A block of code, and the picture right under it, if there is one.
BLOCK = re.compile(r"```(python|bash)\n(.*?)```\n+(?:!\[[^]]*]\(([^)]+)\))?", re.DOTALL)


def save(path: Path, dpi: int = 90) -> None:
    """Save the current figure with a palette of colours, which makes the file a third as large."""
    plt.savefig(path, dpi=dpi, bbox_inches="tight", facecolor="white")
    Image.open(path).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def draw(page: Path) -> None:
    names: dict = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for language, code, picture in BLOCK.findall(page.read_text(encoding="utf-8")):
            if language == "python":
                exec(code, names)
            else:
                subprocess.run(code, shell=True, check=True)
            if picture:
                save(DOCS / picture)
            plt.close("all")


if __name__ == "__main__":
    plt.switch_backend("agg")
    for name in ("tasks.md", "assess.md"):
        draw(DOCS / name)
