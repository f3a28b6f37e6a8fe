"""The flow that publishes a comparison of runs as artifacts."""

from datetime import datetime

from prefect import flow, tags

from tokenloom.storage.records import fingerprint
from tokenloom.tasks.common.tasks import TAG, Artifacts, flush_artifacts
from tokenloom.tasks.reports.comparison import Comparison, common_start
from tokenloom.tasks.reports.comparison_report import comparison_page, comparison_picture


def publish_comparison(comparison: Comparison) -> str:
    """Publishes the tables and the curves, and returns the flow run's name. The same runs always get the same keys."""
    runs = sorted(run.name for run in (*comparison.runs, *comparison.missing))
    name = "-".join(filter(None, ["compare", common_start(runs).rstrip("-._"), fingerprint(runs)[:6]]))

    @flow(flow_run_name=name, persist_result=False)
    def compare(runs: list[str]) -> None:
        """Show runs side by side."""
        artifacts = Artifacts(name, f"{datetime.now():%Y-%m-%d %H:%M}")
        artifacts.page("report", comparison_page(comparison))
        if picture := comparison_picture(comparison):
            artifacts.picture("curves", picture)
        flush_artifacts()

    with tags(TAG):
        compare(runs)
    return name
