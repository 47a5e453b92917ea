"""The cache during a fit: file counts, kills, full disks, damage and concurrent jobs."""

import errno
import os
import shutil
import time
from pathlib import Path

import pytest
from helpers import SMALL_CODEBOOK, write_grains
from jobs import flip_bit, list_temp_files, start_script
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load, save

from subcat_torch import TextureClassifier
from subcat_torch.cache import digests, store
from subcat_torch.cache.digests import MIN_FILE_AGE_SECONDS
from subcat_torch.cache.shards import HEADER_BYTES, Shard
from subcat_torch.utils.files import DiskFullError

PARTS = "sketches", "copies", "codebooks", "features"
FIT_OPTIONS = [
    "--preset=classic",
    "--set=features=ifv",
    *(f"--set=codebook.{name}={value}" for name, value in SMALL_CODEBOOK.items()),
]
DAMAGE_FUNCTIONS = {
    "truncated": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "flipped_data": lambda content: flip_bit(content, -1),
    "flipped_index": lambda content: flip_bit(content, HEADER_BYTES + 12),
    "no_checksum": lambda content: save(load(content)),
}

KILLED_FIT_SCRIPT = """
import os
from subcat_torch.cache import digests, store
from subcat_torch.cli.command import main
write_shard, feature_paths = store.write_shard, []
def write_or_exit(path, blocks):
    write_shard(path, blocks)
    feature_paths.extend([path] * (path.parent.name == "features"))
    if len(feature_paths) == 2:
        os.truncate(path, 100)
        os.kill(os.getpid(), 9)
store.write_shard = write_or_exit
main()
"""

# Neither job starts until both have imported the package.
CONCURRENT_FIT_SCRIPT = """
import os
from pathlib import Path
from jobs import wait_until
import subcat_torch.cli.fit
from subcat_torch.cli.command import main
Path(f"ready-{os.getpid()}").touch()
wait_until(lambda: len(list(Path().glob("ready-*"))) == 2)
main()
"""

READ_ONLY_FIT_SCRIPT = """
import os, sys
from pathlib import Path
from subcat_torch.cli.command import main
def make_read_only(directory):
    for path in (directory, *directory.rglob("*")):
        path.chmod(0o555)
    try:
        (directory / "probe").touch()
    except PermissionError:
        return
    sys.exit(f"{directory} is still writable.")
options = sys.argv[1:]
for directory, model in (("data", "first"), (os.environ["SUBCAT_CACHE"], "second")):
    make_read_only(Path(directory))
    sys.argv[1:] = ["fit", "data", "-o", model, *options]
    main()
"""


@pytest.fixture(autouse=True)
def ignore_file_age(monkeypatch):
    """A fit stores more entries for old files. Tests with subprocesses sleep instead."""
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", 0)


@pytest.fixture
def paths(tmp_path):
    """Two classes, with a near-duplicate so that the entry in `copies` is not empty."""
    paths = write_grains(tmp_path / "data", {"oak": 5, "ash": 5})
    (duplicate_path := paths[0].with_stem("copy")).write_bytes(paths[0].read_bytes() + b"\0")
    return [*paths, duplicate_path]


def fit_and_predict(paths):
    classifier = TextureClassifier(device="cpu", features="ifv", codebook=SMALL_CODEBOOK)
    return classifier.fit(paths, [path.parent.name for path in paths]).predict_proba(paths)


def list_shards(cache, parts=PARTS):
    return {path for part in parts for path in cache.glob(f"{part}/*/*.safetensors")}


def list_entries(cache):
    """Return the namespace and key of every stored entry, with repetitions."""
    shards = map(Shard.from_file, list_shards(cache))
    return sorted((shard.path.parent.name, key) for shard in shards for key in shard.keys)


def assert_equal_models(*model_paths):
    expected, *others = (load(Path(path).read_bytes()) for path in model_paths)
    for actual in others:
        assert actual.keys() == expected.keys()
        for name, array in actual.items():
            # Subprocesses use one thread, which changes the float64 rounding.
            assert_allclose(array, expected[name], rtol=1e-9, atol=1e-12, err_msg=name)


def test_fit_of_300_images_stays_within_40_files(subcat, cache):
    write_grains("data", {"oak": 100, "ash": 100, "elm": 100})
    subcat("fit", "data", "-o", "model", *(o for o in FIT_OPTIONS if "features=" not in o))
    assert list_shards(cache, ["digests"])
    assert sum(path.is_file() for path in cache.rglob("*")) <= 40


def test_fit_resumes_after_kill_during_write(paths, subcat, cache):
    time.sleep(MIN_FILE_AGE_SECONDS)
    assert start_script(KILLED_FIT_SCRIPT, "fit", "data", "-o", "killed", *FIT_OPTIONS).wait() == -9
    finished_shards = list_shards(cache)
    assert len(list_shards(cache, ["features"])) == 1
    assert list_temp_files(cache)

    subcat("fit", "data", "-o", "resumed", *FIT_OPTIONS)

    assert finished_shards <= list_shards(cache)
    assert not list_temp_files(cache) and not list(cache.rglob("*.lock"))
    entries = list_entries(cache)
    shutil.rmtree(cache)
    subcat("fit", "data", "-o", "expected", *FIT_OPTIONS)
    assert list_entries(cache) == entries
    assert_equal_models("expected", "resumed")


@pytest.mark.parametrize("part", PARTS)
def test_fit_reports_full_disk_and_resumes(paths, cache, monkeypatch, part):
    write_shard = store.write_shard

    def write_until_full(path, blocks):
        write_shard(path, blocks)
        if path.parent.name == part:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DiskFullError) as caught:
        patch.setattr(store, "write_shard", write_until_full)
        fit_and_predict(paths)
    for phrase in (f"Cannot write {cache / part}", "No space", "SUBCAT_CACHE"):
        assert phrase in str(caught.value)
    assert not list_temp_files(cache)

    finished_shards, actual = list_shards(cache), fit_and_predict(paths)
    assert finished_shards <= list_shards(cache)
    shutil.rmtree(cache)
    assert_array_equal(actual, fit_and_predict(paths))


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_fit_recomputes_damaged_shards(paths, cache, damage):
    expected = fit_and_predict(paths)
    assert all(list_shards(cache, [part]) for part in PARTS)
    for path in list_shards(cache):
        path.write_bytes(DAMAGE_FUNCTIONS[damage](path.read_bytes()))

    assert_array_equal(fit_and_predict(paths), expected)

    repaired_shards = list_shards(cache)
    assert_array_equal(fit_and_predict(paths), expected)
    assert list_shards(cache) == repaired_shards


def test_fit_above_limit_gives_same_result(paths, cache, monkeypatch):
    expected, entries = fit_and_predict(paths), list_entries(cache)
    shutil.rmtree(cache)
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "2kB")
    assert_array_equal(fit_and_predict(paths), expected)
    assert set(list_entries(cache)) < set(entries)


def test_concurrent_fits_compute_each_entry_once(subcat, cache):
    write_grains("data", {"oak": 35, "ash": 35})
    time.sleep(MIN_FILE_AGE_SECONDS)
    jobs = [
        start_script(CONCURRENT_FIT_SCRIPT, "fit", "data", "-o", name, *FIT_OPTIONS)
        for name in ("first", "second")
    ]
    assert [job.wait() for job in jobs] == [0, 0]
    assert not list(cache.rglob("*.lock"))
    entries = list_entries(cache)

    shutil.rmtree(cache)
    subcat("fit", "data", "-o", "expected", *FIT_OPTIONS)
    assert list_entries(cache) == entries
    assert_equal_models("expected", "first", "second")


@pytest.mark.skipif(os.name == "nt", reason="directories have no modes")
def test_fit_works_with_read_only_dataset_and_complete_read_only_cache(paths, tmp_path):
    launcher = []
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root ignores file modes")
        launcher = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    job = start_script(READ_ONLY_FIT_SCRIPT, *FIT_OPTIONS, launcher=launcher, cwd=tmp_path)
    assert job.wait() == 0
    assert_equal_models(tmp_path / "first", tmp_path / "second")
