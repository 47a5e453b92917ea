"""`subcat plan`: choose the words to ask annotators about, and report the expected recall."""

import logging
from argparse import Namespace

import numpy as np
from numpy.typing import NDArray

from subcat_torch.attributes import planner
from subcat_torch.attributes.annotations import AnnotationTask, read_annotation_task
from subcat_torch.cli.output import TableWriter, check_output_path, format_image_error
from subcat_torch.errors import InputError
from subcat_torch.report.pages import is_plan_report, write_plan_report
from subcat_torch.report.text import format_percent, format_quantity
from subcat_torch.utils.text import format_count, format_list

logger = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    """Run `subcat plan`. It imports torch only with `--model`."""
    if arguments.model and not arguments.images:
        raise InputError("--model needs the directory IMAGES.")
    if not arguments.model and (arguments.weights or arguments.range):
        raise InputError("--weights and --range need --model.")
    check_output_path(arguments.report, "plan", is_plan_report)
    task = read_annotation_task(arguments.labels, arguments.images)
    annotated_presence, pending_presence, model_notes = (
        _predict_presence(task, arguments) if arguments.model else (None, None, [])
    )
    evaluation = planner.evaluate_plan(
        task.present, task.keys, arguments.budget, annotated_presence
    )
    notes = [*task.notes, *model_notes]
    if arguments.model and len(evaluation.recalls) < 2:
        notes.append(
            "The model's effect on recall is unknown: measuring it requires readable annotated"
            " images that have a word besides their key, and that the model was not fitted on."
        )
    if evaluation.test_count < len(task.keys):
        images = format_count(len(task.keys), "image")
        notes.append(f"Recall is measured on {evaluation.test_count} of {images}.")
    headline = _format_headline(evaluation, len(task.words))
    # Written before the rows, whose reader may close the pipe early.
    write_plan_report(
        arguments.report,
        headline=headline,
        attributes=task.words,
        budget=evaluation.budget,
        annotated_count=len(task.keys),
        pending_count=len(task.pending_keys),
        fold_count=evaluation.fold_count,
        joint_probabilities=planner.compute_joint_probability(task.present),
        occurrence_counts=evaluation.occurrence_counts,
        recalls=evaluation.recalls,
        notes=notes,
    )
    for message in (*notes, headline, f"Report: {arguments.report}"):
        logger.info(message)
    if arguments.images:
        rows = [(str(path), key) for path, key in task.pending_keys.items()]
    else:
        rows = [("", key) for key in np.unique(task.keys).tolist()]
    _print_questions(task, rows, pending_presence, evaluation.budget)


def _predict_presence(
    task: AnnotationTask, arguments: Namespace
) -> tuple[NDArray[np.float64], NDArray[np.float64], list[str]]:
    """Return the presence for the annotated and the pending images, and notes for the user."""
    from subcat_torch.attributes.task_predictions import predict_task
    from subcat_torch.model.serialization import load_model
    from subcat_torch.utils.runtime import Runtime

    runtime = Runtime.from_device(arguments.device)
    model = load_model(arguments.model, runtime, arguments.weights, arguments.range)
    predictions, notes = predict_task(model, task, runtime), []
    for error in predictions.errors:
        logger.warning(f"Planned without the model: {format_image_error(error)}")
    if words := predictions.missing_words:
        notes.append(f"Words that are not classes of the model: {format_list(words)}.")
    if count := predictions.training_image_count:
        images = format_count(count, "annotated image")
        notes.append(f"The model was fitted on {images}, which cannot test it.")
    return predictions.annotated_presence, predictions.pending_presence, notes


def _format_headline(evaluation: planner.PlanEvaluation, word_count: int) -> str:
    if not evaluation.recalls:
        return "Recall is unknown: no annotated image has a word besides its key."
    results = (
        f"{format_percent(recall.curve[evaluation.budget], 1)} {method}"
        for recall, method in zip(
            evaluation.recalls, ("by the key word", "with the model"), strict=False
        )
    )
    questions = format_quantity(word_count - 1, "question")
    return f"Cross-validated recall with {evaluation.budget} of {questions}: {', '.join(results)}."


def _print_questions(
    task: AnnotationTask,
    rows: list[tuple[str, int]],
    presence: NDArray[np.float64] | None,
    budget: int,
) -> None:
    keys = np.array([key for _, key in rows], np.int64)
    conditional = planner.compute_conditional_probability(task.present, task.keys)
    orders = planner.order_questions(conditional, keys, presence)
    table = TableWriter(["path", "key", "ask"])
    for (path, key), order in zip(rows, orders, strict=True):
        questions = " ".join(task.words[index] for index in order[:budget])
        table.write_row({"path": path, "key": task.words[key], "ask": questions})
