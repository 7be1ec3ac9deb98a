"""What each constant of spilling earns, on the files of record_launches.py."""

import lzma
import subprocess
from pathlib import Path

from report import Report

SHARES = {"activations": 0.75, "fine_tuning": 0.65, "lora": 0.5, "prefill": 0.5}
FIRST_JUDGED_STEP = 4


def add_table(report: Report, program: Path) -> None:
    folder = Path(__file__).parent / "launches"
    jobs = {name: lzma.decompress((folder / f"{name}.txt.xz").read_bytes()) for name in SHARES}
    rows = []
    for variant in ["", *subprocess.check_output([program], text=True).splitlines()]:
        row = {"Change": f"`{variant}`" if variant else "None"}
        for name, launches in jobs.items():
            command = [program, str(SHARES[name]), *filter(None, [variant])]
            passes = list(map(float, subprocess.check_output(command, input=launches).split()))
            early, later = passes[:FIRST_JUDGED_STEP], passes[FIRST_JUDGED_STEP:]
            row[name] = f"{sum(early):.1f}, {sum(later) / len(later):.2f}"
        rows.append(row)
    report.table("Passes of the lacking bytes: until step 4 in all, and in each later step", rows)
