"""Checks the last test run against the floor and the summary. With --update, rewrites the one and raises the other."""

import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
FLOOR, SUMMARY, REPORT = HERE / "floor", HERE / "summary.md", HERE.parent / "build" / "coverage.json"
DRIFT = 0.5  # percentage points by which runs may differ, as threads interleave

Files = dict[str, dict[str, Any]]


def percent(files: Files) -> float:
    covered = sum(file["covered_lines"] + file["covered_branches"] for file in files.values())
    return 100 * covered / sum(file["num_statements"] + file["num_branches"] for file in files.values())


def summary(files: Files) -> str:
    lines = [
        "# Coverage",
        "",
        f"Lines and branches: **{percent(files):.1f}%**. `make coverage` writes this page, on a machine without a GPU,",
        "where the portable kernels run in Triton's interpreter and the Hopper kernels in the tests' emulator.",
        "",
        "| File | Lines | Branches | Covered |",
        "|---|--:|--:|--:|",
    ]
    for name, file in sorted(files.items()):
        counts = f"{file['covered_lines']}/{file['num_statements']} | {file['covered_branches']}/{file['num_branches']}"
        lines.append(f"| `{name}` | {counts} | {percent({name: file}):.0f}% |")
    return "\n".join(lines) + "\n"


def highest_floor() -> int:
    """Of every commit so far, and never less than the first."""
    command = ["git", "log", "--patch", "--format=", "--", FLOOR.name]
    log = subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout if shutil.which("git") else ""
    return max([92, *map(int, re.findall(r"^\+(\d+)$", log, re.MULTILINE))])


def faults(files: Files) -> list[str]:
    total, floor, page = percent(files), int(FLOOR.read_text()), SUMMARY.read_text()
    found = []
    if total < floor:
        found.append(f"coverage is {total:.2f}%, below the floor of {floor}%")
    if floor < highest_floor():
        found.append(f"the floor was {highest_floor()}% and may only rise, but is {floor}%")
    stated = float(re.findall(r"\*\*([\d.]+)%", page)[0])
    if abs(stated - total) > DRIFT or set(re.findall(r"^\| `(.+?)`", page, re.MULTILINE)) != set(files):
        found.append("coverage/summary.md is out of date; run `make coverage`")
    return found


def main() -> int:
    import torch

    if torch.cuda.is_available():
        print(
            "Coverage is not checked on a GPU, where no kernel body is traced. Set CUDA_VISIBLE_DEVICES= to check it."
        )
        return 0
    measured = json.loads(REPORT.read_text())["files"].items()
    files = {
        path.partition("src/gemsattn/")[2]: file["summary"]
        for path, file in measured
        if file["summary"]["num_statements"]
    }
    total = percent(files)
    if "--update" in sys.argv:
        SUMMARY.write_text(summary(files))
        FLOOR.write_text(f"{max(int(FLOOR.read_text()), math.floor(total - 2 * DRIFT))}\n")
    found = faults(files)
    print(*found or [f"Coverage is {total:.2f}%; the floor is {FLOOR.read_text().strip()}%."], sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
