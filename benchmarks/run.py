"""Regenerate every table in the docs. Run it alone on the machine, since it measures time."""

import importlib

from common import Folder

BENCHMARKS = (
    "default",
    "speed",
    "conditions",
    "answers",
    "scisr",
    "network",
    "members",
    "ensemble",
    "assess",
    "studies",
    "large",
)

if __name__ == "__main__":
    folder = Folder.from_command_line()
    for name in BENCHMARKS:
        importlib.import_module(name).main(folder)
