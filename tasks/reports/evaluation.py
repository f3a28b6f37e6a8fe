"""An evaluation's pages: a report that compares the models, and some of their samples."""

from tokenloom.storage.evaluations import Evaluation, EvaluationFolder
from tokenloom.tasks.common.text import escaped, fenced, table


def report_page(run: str, evaluation: Evaluation) -> str:
    tables = filter(None, [evaluation.rows(), evaluation.change_rows()])
    parts = [f"# Evaluation of {escaped(run)}", *(table(header, rows) for header, *rows in tables)]
    if caveats := evaluation.caveats():
        parts.append("\n".join(f"- {escaped(line)}" for line in caveats))
    parts.append(escaped(evaluation.method))
    for model in evaluation.models:
        lines = [*model.notes, *model.warnings, f"Its digest begins {model.digest[:12]}."]
        parts += [f"## {escaped(model.name)}", "\n".join(f"- {escaped(line)}" for line in lines)]
    return "\n\n".join(parts) + "\n"


def samples_page(folder: EvaluationFolder, evaluation: Evaluation) -> str:
    """Shows a sample that passed and one that failed, of each measurement. Each is of a new problem if possible."""
    parts, shown = [], set[str]()
    for model in evaluation.models:
        for measurement, name in model.results.items():
            samples = folder.result_folder(name).samples()
            for passed in (True, False):
                if not (alike := [each for each in samples if each.ids and each.passed == passed]):
                    continue
                sample = next((each for each in alike if each.task_id not in shown), alike[0])
                shown.add(sample.task_id)
                parts += [
                    f"### {escaped(f'{model.name}, {measurement}')}: a sample that {'passed' if passed else 'failed'}",
                    fenced(f"Problem {sample.task_id}\n\n{sample.prompt}"),
                    fenced(f"[{sample.reason}]\n{sample.completion}"),
                ]
    return "\n\n".join(parts)
