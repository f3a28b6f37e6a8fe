"""What `doctor` found."""

import json
from collections.abc import Iterable

from tokenloom.doctor.findings import Finding
from tokenloom.reports.text import printable


def print_findings(findings: Iterable[tuple[str, Finding]], as_json: bool) -> list[str]:
    """Prints each as it comes, and returns the checks that failed."""
    failed = []
    for name, finding in findings:
        failed += [name] * (finding.outcome == "failed")
        text = printable(" ".join(finding.text.split()))
        line = json.dumps({"check": name, "outcome": finding.outcome, "text": text})
        print(line if as_json else f"{finding.outcome:8} {name:12} {text}", flush=True)
    return failed
