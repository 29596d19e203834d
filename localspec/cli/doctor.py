"""localspec doctor"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from localspec.cli.options import Json
from localspec.cli.output import note, write_result

if TYPE_CHECKING:
    from localspec.doctor.diagnosis import CardReport, Diagnosis


def doctor(
    device: Annotated[
        str,
        typer.Option("--device", metavar="NAME", help="auto (every card), cpu, hip[:N,...], cuda[:N,...] or torch."),
    ] = "auto",
    kernels: Annotated[
        str, typer.Option("--kernels", metavar="KIND", help="The GPU kernels to test: fast or safe.")
    ] = "fast",
    report: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Also time each card, and write it all there for a bug report."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check what is installed, test each card, and say how to cure any problem."""
    from localspec.doctor.diagnosis import diagnose

    if report and report.exists() and not report.is_file():
        raise typer.BadParameter(f"{report} is not a plain file.", param_hint="--report")
    found = diagnose(device, kernels, lambda found: _save(found, report), note, profiled=report is not None)
    if report:
        note(f"Wrote {report}.")
    write_result(found.for_bug_report(), "\n".join(_describe(found)), as_json)
    if found.problems:
        raise typer.Exit(1)


def _save(found: "Diagnosis", path: Path | None) -> None:
    """Written atomically and synced after each step, since the next step may hang the machine."""
    from localspec.files.replace import replace_file

    if path:
        replace_file(path, json.dumps(found.for_bug_report(), indent=1).encode() + b"\n")


def _describe(found: "Diagnosis") -> Iterator[str]:
    yield _row("Versions", ", ".join(f"{name} {version}" for name, version in found.versions.items()))
    yield _row("Processor", f"{found.processor}, {found.memory_bytes / (1 << 30):.0f} GiB of memory")
    if found.host_device:
        yield _row("Kernels", found.host_device)
    for name, value in found.environment.items():
        yield _row("Setting", f"{name}={value}")
    for runtime in found.runtimes:
        yield _row(runtime.kind.upper(), f"{runtime.version}, from {runtime.path}")
    for report in found.cards:
        yield from _describe_card(report)
    for check in found.link.checks if found.link else ():
        yield _row("Link", f"{check.name}: {check.detail}")
    for label, findings in (("Advice", found.advice), ("Problem", found.problems)):
        for finding in findings:
            yield ""
            yield _row(label, finding.cause)
            if finding.cure:
                yield _row("", finding.cure)
    if not found.problems:
        tested = any(report.self_test for report in found.cards)
        yield ""
        yield "No problems found." if tested else "No problems found. No graphics card was tested."


def _describe_card(report: "CardReport") -> Iterator[str]:
    card = report.card
    sizes = f"{card.total_bytes >> 20:,} MiB, {card.compute_units} compute units"
    yield _row(f"{card.kind}:{card.index}", f"{card.name}, {card.architecture}, {sizes}")
    if report.hardware and report.hardware.bar_bytes:
        yield _row("", f"BAR: {report.hardware.bar_bytes >> 20:,} MiB")
    if report.unused_because:
        yield _row("", report.unused_because)
    if report.self_test:
        if report.self_test.variants:
            yield _row("", f"Variants: {report.self_test.variants}")
        for check in report.self_test.checks:
            verdict = "ok" if check.passed else "FAILED"
            yield _row("", f"{verdict:<7}{check.name}{': ' if check.detail else ''}{check.detail}")
        for speed in report.self_test.speeds:
            yield _row("", f"{speed.gigabytes_per_second:6,.0f} GB/s  {speed.name}")


def _row(label: str, text: str) -> str:
    return f"{label:<11}{text}"
