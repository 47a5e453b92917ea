"""Fixtures for the tests of attributes/ and of the commands that use it."""

import pytest
from helpers import write_grains

from subcat_torch import TextureClassifier

WORDS = ["=lined", "<b>woven", "Zig zag"]
WORD_MODEL_SETTINGS = {
    "features": "ifv",
    "classifier": "one_vs_rest",
    "codebook": {"components": 4, "dimensions": 8, "samples_per_component": 200},
}


@pytest.fixture(scope="session")
def word_model(tmp_path_factory):
    """The file of a small model whose classes are `WORDS`, for grains of kinds 0, 1 and 2."""
    directory = tmp_path_factory.mktemp("words")
    paths = write_grains(directory, dict.fromkeys(WORDS, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUBCAT_CACHE", str(directory / "cache"))
        classifier = TextureClassifier(fused=False, **WORD_MODEL_SETTINGS)
        classifier.fit(paths, [path.parent.name for path in paths]).save(directory / "model")
    return directory / "model"


@pytest.fixture
def search(subcat, word_model, monkeypatch):
    """Run `subcat search` on the directory `new`, whose a, b and c have the three `WORDS`."""
    write_grains("new", {"a": 3, "b": 3, "c": 3}, first_seed=50)
    monkeypatch.setattr("subcat_torch.cache.digests.MIN_FILE_AGE_SECONDS", 0)

    def run_search(*options, directory="new", status=0):
        return subcat("search", directory, "--model", word_model, *options, status=status)

    return run_search
