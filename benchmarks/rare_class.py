"""Recall of one rare class among common ones, with and without `balanced`.

Each class of a directory is the rare one once. The others have 50 training images, and all are
tested on the remaining images.
"""

import argparse
from pathlib import Path

import numpy as np
from common import create_records, fit_extractors

from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import WeightedKernelSum
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime

COMMON_CLASS_SIZE = 50


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    paths = np.array(sorted(parser.parse_args().directory.glob("*/*.jpg")))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    order = np.random.default_rng(1).permutation(len(paths))
    paths, labels = paths[order], labels[order]
    rank = np.array([(labels[:index] == label).sum() for index, label in enumerate(labels)])
    # The backbone is not fitted on these images, so one set of vectors serves every rare class.
    fast, runtime = compose_settings({"experiment": "fast"}), Runtime.from_device("cpu")
    extractors, is_test = fit_extractors(fast, paths[:1], runtime), rank >= COMMON_CLASS_SIZE
    with VectorStore(runtime) as store:
        x = store.get(extractors, create_records(paths, fast.max_pixels))["deep"]
    for count in (1, 2, 5):
        for balanced in (False, True):
            settings = compose_settings({"experiment": "fast", "classifier.balanced": balanced})
            recalls = []
            for rare_label in range(labels.max() + 1):
                is_train = rank < np.where(labels == rare_label, count, COMMON_CLASS_SIZE)
                kernel = WeightedKernelSum.from_settings(settings, {"deep": x[is_train]})
                classifier, _ = VectorClassifier.fit(kernel, labels[is_train], settings.classifier)
                predicted = classifier({"deep": x[is_test]}, exact=False).labels.numpy()
                is_correct, is_rare = predicted == labels[is_test], labels[is_test] == rare_label
                recalls.append([is_correct[is_rare].mean(), is_correct[~is_rare].mean()])
            rare, common = 100 * np.mean(recalls, 0)
            print(f"{count} images, balanced={balanced}: rare {rare:.0f}, common {common:.0f}")


if __name__ == "__main__":
    main()
