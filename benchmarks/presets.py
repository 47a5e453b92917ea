"""Compare the presets with the linear probe, on the same splits and files.

presets.py DATASET ROOT EXPERIMENT... [--presets NAME...]. All vectors are cached, also the probe's.
A name may include settings, as in classic,orientations=2.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path

import cv2
import numpy as np
import probe
import yaml
from common import create_driver
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.config.compose import compose_settings, load_dataset_preset
from subcat_torch.data.image import ImageRecord
from subcat_torch.evaluation.metrics import compute_calibration_error, compute_mean_class_accuracy
from subcat_torch.experiment.protocols import load_protocol
from subcat_torch.pipeline.results import BLOCK_ROWS
from subcat_torch.pipeline.training_set import TrainingSet
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime

RUNTIME = Runtime.from_device("auto")
PROTOCOLS = {
    "90/10": {"protocol": "folds", "split_count": 10},
    "three_samples": {"protocol": "test_on_one_sample"},
}
CHANGED_PER_CLASS = 20
CHANGES = {
    "unchanged": lambda image: image,
    "turned by 90°": np.rot90,
    "blurred, σ = 2": lambda image: cv2.GaussianBlur(image, (0, 0), 2),
    "darkened to a third": lambda image: image // 3,
    "half the size": lambda image: cv2.resize(image, None, None, 0.5, 0.5, cv2.INTER_AREA),
}


def get_probe_vectors(examples):
    namespace = CacheNamespace(
        "features", "probe", compute_cache_key(None, probe.NETWORK, probe.SIZE)
    )
    digests = [example.image.digest for example in examples]
    vectors, is_cached = namespace.read_rows(digests)
    if is_cached.all():
        return vectors
    missing = {e.image.digest: e.image.path for e in compress(examples, ~is_cached)}
    computed = probe.embed_images(list(missing.values()))
    namespace.write_rows(list(missing), computed)
    rows = dict(zip(digests, vectors, strict=True)) | dict(zip(missing, computed, strict=True))
    return np.stack([rows[digest] for digest in digests])


def predict_tasks(preset, scan, tasks):
    """For each task's training and test examples, yield the classes, and arrays by name."""
    if preset == "probe":
        get_probe_vectors([example for task in tasks for part in task for example in part])
        for train, test in tasks:
            model = LogisticRegression(max_iter=1000)
            model.fit(get_probe_vectors(train), [example.label for example in train])
            yield model.classes_, {"probabilities": model.predict_proba(get_probe_vectors(test))}
        return
    name, *changes = preset.split(",")
    overrides = {key: yaml.safe_load(value) for key, value in (c.split("=") for c in changes)}
    settings = compose_settings(overrides | ({} if name == "default" else {"experiment": name}))
    training_sets = [TrainingSet.from_examples(train, scan, settings) for train, _ in tasks]
    test_sets = [
        [replace(e.image, max_pixels=settings.max_pixels) for e in test] for _, test in tasks
    ]
    with VectorStore(RUNTIME) as store:
        driver = create_driver(settings, training_sets, store)
        driver.extract(range(len(tasks)), chain.from_iterable(test_sets))
        for index, images in enumerate(test_sets):
            model = driver.fit_model(index).model
            blocks = store.iterate_blocks(model.extractors, images, BLOCK_ROWS)
            parts = [predict_vectors(model.classifier, vectors) for vectors in blocks]
            yield model.classes, {key: np.concatenate([p[key] for p in parts]) for key in parts[0]}


def predict_vectors(classifier, vectors):
    """Return the fields of the prediction, and each query's largest kernel value."""
    similarities = classifier.kernel(vectors, exact=False)["all"][0].amax(1).cpu().numpy()
    return classifier(vectors, exact=False).numpy()._asdict() | {"similarity": similarities}


def format_mean(values, sign=""):
    deviation = f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{np.mean(values):{sign}.1f}{deviation}"


def compare_presets(title, presets, scan, tasks):
    label_sets, baseline = [np.array([e.label for e in test]) for _, test in tasks], None
    for preset in presets:
        results = defaultdict(list)
        for labels, (classes, outputs) in zip(
            label_sets, predict_tasks(preset, scan, tasks), strict=True
        ):
            predicted = classes[outputs["probabilities"].argmax(1)]
            results["accuracy"].append(compute_mean_class_accuracy(labels, predicted))
            results["confidence"].extend(outputs["probabilities"].max(1))
            results["is_correct"].extend(predicted == labels)
            if preset != "probe":
                results["svm_accuracy"].append(
                    compute_mean_class_accuracy(labels, classes[outputs["svm_scores"].argmax(1)])
                )
                if not np.isnan(outputs["novelty"]).any():
                    results["false_alarms"].append(100 * np.mean(outputs["novelty"] > 0.95))
        accuracy = np.array(results["accuracy"])
        error = compute_calibration_error(
            np.array(results["confidence"]), np.array(results["is_correct"])
        )
        figures = [f"{title}, {preset}: {format_mean(accuracy)}", f"ECE {error:.3f}"]
        if preset == "probe":
            baseline = accuracy
        else:
            figures.append(f"fusion {format_mean(accuracy - results['svm_accuracy'], '+')}")
            if baseline is not None:
                figures.append(f"over the probe {format_mean(accuracy - baseline, '+')}")
            if results["false_alarms"]:
                figures.append(f"false alarms at 5% {format_mean(results['false_alarms'])}")
        print("; ".join(figures), flush=True)


def group_by_class(examples):
    classes = defaultdict(list)
    for example in examples:
        classes[example.label].append(example)
    return [classes[label] for label in sorted(classes)]


def run_accuracy(protocol, presets):
    compare_presets(
        "protocol", presets, protocol.scan, [(s.train, s.test) for s in protocol.splits]
    )


def run_few_images(protocol, presets):
    for count in (1, 3, 10):
        random, tasks = np.random.default_rng(count), []
        for split in protocol.splits:
            sampled = [
                c[i]
                for c in group_by_class(split.train)
                for i in random.permutation(len(c))[:count]
            ]
            tasks.append((sampled, split.test))
        compare_presets(f"{count} per class", presets, protocol.scan, tasks)


def run_changed_images(protocol, presets):
    """Test on transformed copies of some of the first split's test images."""
    split = protocol.splits[0]
    originals = [e for members in group_by_class(split.test) for e in members[:CHANGED_PER_CLASS]]
    with tempfile.TemporaryDirectory() as directory:
        for name, change in CHANGES.items():
            test = list(originals)
            for index, example in enumerate(originals if name != "unchanged" else ()):
                path = Path(directory, f"{index}.png")
                cv2.imwrite(str(path), change(example.image.read_pixels())[..., ::-1])
                test[index] = example._replace(image=ImageRecord.from_image(path))
            compare_presets(name, presets, protocol.scan, [(split.train, test)])


def run_new_classes(protocol, presets):
    """Detect novelty on the first split, with each third of the classes excluded from training."""
    split = protocol.splits[0]
    groups = list(enumerate(group_by_class(split.train)))
    tasks = [([e for i, c in groups if i % 3 != n for e in c], split.test) for n in range(3)]
    for preset in (preset for preset in presets if preset != "probe"):
        areas = defaultdict(list)
        for classes, outputs in predict_tasks(preset, protocol.scan, tasks):
            is_new = ~np.isin([example.label for example in split.test], classes)
            areas["novelty"].append(roc_auc_score(is_new, outputs["novelty"]))
            areas["top probability"].append(roc_auc_score(is_new, -outputs["probabilities"].max(1)))
            areas["nearest neighbor"].append(roc_auc_score(is_new, -outputs["similarity"]))
        figures = (
            f"{name} {format_mean(100 * np.array(values))}" for name, values in areas.items()
        )
        print(f"AUROC, {preset}: {'; '.join(figures)}", flush=True)


EXPERIMENTS = {
    "accuracy": run_accuracy,
    "few_images": run_few_images,
    "changed_images": run_changed_images,
    "new_classes": run_new_classes,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("root", type=Path)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--presets", nargs="+", default=["probe", "classic", "fast", "default"])
    parser.add_argument("--protocol", choices=PROTOCOLS, help="overrides the dataset's")
    parser.add_argument("--splits", type=int, nargs="+")
    arguments = parser.parse_args()
    dataset = load_dataset_preset(arguments.dataset, arguments.root)
    dataset = dataset.model_copy(update=PROTOCOLS.get(arguments.protocol, {}))
    protocol = load_protocol(dataset, arguments.splits, compose_settings({}))
    for name in arguments.experiments:
        EXPERIMENTS[name](protocol, arguments.presets)
