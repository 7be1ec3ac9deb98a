"""The tables of what each constant of the policy earns. tests/policy/ablation.cpp runs them."""

import lzma
import re
import subprocess
from pathlib import Path

from report import Report

LAGS_MS = (0, 20)
LEAST_EFFECT = 0.02


def add_tables(report: Report, program: Path, traces: list[Path]) -> None:
    effects: dict[str, float] = {}  # Each constant's largest relative change of any figure.
    report.table("Constants varied on the traces", _trace_rows(program, traces, effects))
    report.table("Constants varied on scenarios", _scenario_rows(program, effects))
    for constant, effect in effects.items():
        report.expect(effect >= LEAST_EFFECT, f"{constant} earns nothing")


def _lines(*command: Path | str, given: str = "") -> list[list[str]]:
    output = subprocess.check_output(command, input=given, text=True)
    return [line.split("\t") for line in output.splitlines()]


def _label(variant: str) -> str:
    return ", ".join(f"`{one.strip('. ')}`" for one in variant.split(",")) if variant else "None"


def _note_effect(effects: dict[str, float], variant: str, usual: int, varied: int) -> None:
    """A variant of two constants counts for neither."""
    if len(names := re.findall(r"(\w+) = ", variant)) == 1:
        effect = abs(varied - usual) / max(usual, 1)
        effects[names[0]] = max(effects.get(names[0], 0), effect)
    for name in names:
        effects.setdefault(name, 0)


def _trace_rows(
    program: Path, traces: list[Path], effects: dict[str, float]
) -> list[dict[str, str]]:
    """For each variant and lag: the trace whose held bytes rise most, and the pages of all."""
    rows: dict[str, dict[str, str]] = {}
    for lag in LAGS_MS:
        held: dict[str, dict[str, int]] = {}
        pages: dict[str, int] = {}
        for path in traces:
            trace = lzma.decompress(path.read_bytes()).decode()
            for variant, peak, mapped in _lines(program, str(1000 * lag), given=trace):
                held.setdefault(variant, {})[path.name.split(".")[0]] = int(peak)
                pages[variant] = pages.get(variant, 0) + int(mapped)
        usual = held[""]
        for variant, peaks in held.items():
            rise, name = max((peak / usual[key] - 1, key) for key, peak in peaks.items())
            row = rows.setdefault(variant, {"Change": _label(variant)})
            row[f"Most held, lag {lag} ms"] = f"{rise:+.1%} {name}" if rise >= 0.001 else "same"
            row[f"Pages, lag {lag} ms"] = f"{pages[variant]:,}"
            _note_effect(effects, variant, usual[name], peaks[name])
            _note_effect(effects, variant, pages[""], pages[variant])
    return list(rows.values())


def _scenario_rows(program: Path, effects: dict[str, float]) -> list[dict[str, str]]:
    figures: dict[tuple[str, str], list[str]] = {}
    for variant, scenario, figure, *values in _lines(program):
        usual, varied = map(int, values)
        change = f"{usual:,}" if usual == varied else f"{usual:,} to {varied:,}"
        figures.setdefault((variant, scenario), []).append(f"{figure}: {change}")
        _note_effect(effects, variant, usual, varied)
    return [
        {
            "Change": _label(variant),
            "Scenario": scenario.replace("_", " "),
            "From the default to that": "; ".join(changes),
        }
        for (variant, scenario), changes in figures.items()
    ]
