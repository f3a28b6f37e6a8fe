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
    """Shows the first sample that passed and the first that failed, of each measurement."""
    parts = []
    for model in evaluation.models:
        for measurement, name in model.results.items():
            firsts = {each.passed: each for each in reversed(folder.result_folder(name).samples()) if each.ids}
            for passed, sample in sorted(firsts.items(), reverse=True):
                parts += [
                    f"### {escaped(f'{model.name}, {measurement}')}: a sample that {'passed' if passed else 'failed'}",
                    fenced(f"Problem {sample.task_id}\n\n{sample.prompt}"),
                    fenced(f"[{sample.reason}]\n{sample.completion}"),
                ]
    return "\n\n".join(parts)
