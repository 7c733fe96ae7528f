"""Measures the manual's tables again, in place. Words after the command keep only some of them.

In a page, a comment such as `<!-- benchmarks/jobs.py city globe -->` names the command that prints
the tables below it. The prose around the tables is left for you to bring up to date.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"^<!-- (benchmarks/.+) -->\n(?:\n?\|.*\n)*", re.M)


def refresh(page: Path, command: str) -> None:
    print(f"\n{page.name}: {command}", flush=True)
    run = [sys.executable, *command.split()]
    printed = subprocess.run(run, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    # Some peers print while they compile.
    table = "".join(line for line in printed.splitlines(True) if line.startswith("|"))
    table = re.sub(r"\n(?=.*\n\|---)", "\n\n", table)  # a blank line before each later table
    print(table, end="")
    fresh = f"<!-- {command} -->\n{table}"
    page.write_text(
        MARKED.sub(lambda old: fresh if old[1] == command else old[0], page.read_text())
    )


if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/*.md")):
        for command in MARKED.findall(page.read_text()):
            if not sys.argv[1:] or any(word in command for word in sys.argv[1:]):
                refresh(page, command)
