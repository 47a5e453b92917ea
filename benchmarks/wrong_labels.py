"""False positive rate and recall of the report's likely wrong labels, as `subcat fit` finds them.

wrong_labels.py fmd DIR --planted 0 0.02 0.05
wrong_labels.py kth_tips2b DIR --classes 10 5 3 --images 120 --draws 10

Each draw takes random classes and images, moves a fraction of the labels to a random other class,
and cross-validates. The dataset's original labels count as correct. Codebooks see no labels, and
are fitted once for each draw.
"""

import argparse
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import yaml
from common import create_driver

from subcat_torch.config.compose import compose_settings, load_dataset_preset
from subcat_torch.evaluation.splits import create_holdout
from subcat_torch.experiment.protocols import load_protocol
from subcat_torch.pipeline.results import evaluate_model
from subcat_torch.pipeline.training_set import TrainingSet
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.report.results import ReportHeader, build_report_data
from subcat_torch.report.sections import list_label_issues
from subcat_torch.utils.runtime import Runtime


def sample_examples(examples, class_count, image_count, random):
    """Return about `image_count` examples, with equally many of each class and specimen."""
    classes = random.permutation(sorted({e.label for e in examples}))[:class_count].tolist()
    selected = []
    for label in classes:
        members, counts, ranks = [e for e in examples if e.label == label], defaultdict(int), {}
        for index in random.permutation(len(members)):
            counts[members[index].group_id] += 1
            ranks[index] = counts[members[index].group_id]
        limit = image_count and round(image_count / len(classes))
        selected += [members[index] for index in sorted(ranks, key=ranks.get)[:limit]]
    return selected


def corrupt_labels(examples, fraction, random):
    """Return the examples with some labels changed, and the paths of the changed ones."""
    examples, classes = list(examples), sorted({e.label for e in examples})
    indices = random.permutation(len(examples))[: round(fraction * len(examples))]
    for index in indices:
        others = [label for label in classes if label != examples[index].label]
        examples[index] = examples[index]._replace(label=str(random.choice(others)))
    return examples, {str(examples[index].image.path) for index in indices}


def find_listed_paths(examples, scan, settings):
    """Cross-validate, and return the paths of the images that the report lists as label issues."""
    training, test_mask = (
        TrainingSet.from_examples(examples, scan, settings),
        np.zeros(len(examples), bool),
    )
    folds = create_holdout(training.labels, training.groups, test_mask, settings.seed).folds
    results = []
    with VectorStore(Runtime.from_device("auto")) as store:
        driver = create_driver(settings, [training], store)
        for fold in range(folds.max() + 1):
            remainder, held_out = training.split(folds == fold)
            fit = driver.fit_model(0, training=remainder, with_novelty=False)
            results.append(evaluate_model(fold + 1, held_out, fit, store))
    header = ReportHeader("", "", {}, [])
    data = build_report_data(header, training.examples, scan, results, results[0].fit, settings)
    issues = list_label_issues(data, data.test_predictions)
    return {data.paths[issue.image_index] for issue, _ in issues}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("root", type=Path)
    parser.add_argument("--set", nargs="*", default=["experiment=fast"], help="none: the default")
    parser.add_argument("--classes", type=int, nargs="+", default=[None])
    parser.add_argument("--images", type=int, help="in each draw; all by default")
    parser.add_argument("--planted", type=float, nargs="+", default=[0])
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--no-groups", action="store_true", help="ignore the specimens")
    arguments = parser.parse_args()
    pairs = (pair.split("=") for pair in arguments.set)
    settings = compose_settings({key: yaml.safe_load(value) for key, value in pairs})
    protocol = load_protocol(load_dataset_preset(arguments.dataset, arguments.root), [1], settings)
    examples = [*protocol.splits[0].train, *protocol.splits[0].test]

    for class_count, fraction in product(arguments.classes, arguments.planted):
        counts = []
        for seed in range(arguments.draws):
            random = np.random.default_rng([seed, class_count or 0])
            sampled = sample_examples(examples, class_count, arguments.images, random)
            if arguments.no_groups:
                sampled = [e._replace(group_id=e.image.path) for e in sampled]
            sampled, corrupted = corrupt_labels(sampled, fraction, random)
            listed = find_listed_paths(sampled, protocol.scan, settings)
            correct_count = len(sampled) - len(corrupted)
            counts.append(
                [len(listed - corrupted), correct_count, len(listed & corrupted), len(corrupted)]
            )
        false_count, correct_count, detected_count, corrupted_count = np.sum(counts, 0)
        print(
            f"{class_count or 'all'} classes, {fraction:.0%} planted: listed {false_count} of"
            f" {correct_count} correct labels ({false_count / correct_count:.2%}; at most"
            f" {np.max(counts, 0)[0]} in a draw) and"
            f" {detected_count} of {corrupted_count} planted ones",
            flush=True,
        )


if __name__ == "__main__":
    main()
