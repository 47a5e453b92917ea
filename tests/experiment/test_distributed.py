import os
from collections import Counter
from pathlib import Path

import pytest
from runs import (
    SUPPORT_DIRECTORY,
    assert_same_results,
    build_train_overrides,
    count_calls,
    create_node_environments,
    create_spy_environment,
    list_encoded_images,
    read_csv_rows,
    start_script,
    wait_for_exit,
)

from subcat_torch.errors import InputError
from subcat_torch.experiment.distributed import DistributedContext

IMAGE_COUNT = 72
TOLERANCE = 1e-9  # the rounding of a matrix product depends on the number of threads
JOIN_TIMEOUT_SECONDS = 8
EXTRACTION = "ExtractionModule.predict_step"


def assert_work_divided(split_counts):
    encoded = list_encoded_images()
    assert list(Counter(path for _, path in encoded).values()) == [1] * IMAGE_COUNT
    assert list(Counter(pid for pid, _ in encoded).values()) == [IMAGE_COUNT // 2] * 2
    assert count_calls("GaussianMixture.fit") == split_counts
    assert count_calls("FitDriver.fit_model") == split_counts


def start_nodes(overrides, directories=("a", "a"), **second_node_fault):
    return [
        start_script(
            *overrides,
            "nodes=2",
            f"out={directory}",
            script=SUPPORT_DIRECTORY / "train_node.py",
            JOIN_TIMEOUT_SECONDS=str(JOIN_TIMEOUT_SECONDS),
            **variables,
            **create_spy_environment(**fault),
        )
        for directory, variables, fault in zip(
            directories, create_node_environments(), ({}, second_node_fault), strict=True
        )
    ]


def test_two_devices_in_sweep_job_match_single_process(subcat, textures, monkeypatch):
    overrides = [*build_train_overrides(textures), "logger=csv"]
    with monkeypatch.context() as patch:
        for name, value in create_spy_environment().items():
            patch.setenv(name, value)
        subcat("train", "-m", *overrides, "devices=2", "out=a")
    assert_work_divided([1, 2])
    monkeypatch.setenv("SUBCAT_CACHE", "other cache")
    subcat("train", *overrides, "out=b")
    assert_same_results("a/0", "b", TOLERANCE)
    logs = [read_csv_rows(f"{run}/lightning_logs/csv/metrics.csv") for run in ("a/0", "b")]
    assert logs[0] == logs[1]


def test_error_on_one_device_stops_run(subcat, textures, monkeypatch):
    fault = {"function": EXTRACTION, "local_rank": "1", "error": "Input/output error"}
    for name, value in create_spy_environment(**fault).items():
        monkeypatch.setenv(name, value)
    result = subcat("train", *build_train_overrides(textures), "devices=2", "out=a", status=1)
    assert "Error: Input/output error (on rank 1)" in result.err
    assert "MASTER_PORT" not in os.environ  # the next job of a sweep would use it


def test_two_nodes_match_single_process_despite_slow_rank(subcat, textures, monkeypatch):
    overrides = build_train_overrides(textures, splits="[1,2]")
    fault = {"function": EXTRACTION, "delay_seconds": JOIN_TIMEOUT_SECONDS + 2}
    first, second = map(wait_for_exit, start_nodes(overrides, ("a", "later time"), **fault))
    assert (first[0], second[:2]) == (0, (0, "")), (first, second)
    assert_work_divided([1, 1])
    assert not Path("later time").exists()
    monkeypatch.setenv("SUBCAT_CACHE", "other cache")
    output = subcat("train", *overrides, "out=b").out
    assert first[1].splitlines()[:-1] == output.splitlines()[:-1]
    assert_same_results("a", "b", TOLERANCE)


@pytest.mark.parametrize(
    ("signal_name", "rank_timeout"), [("SIGKILL", "null"), ("SIGSTOP", JOIN_TIMEOUT_SECONDS)]
)
def test_lost_node_stops_other_node(textures, tmp_path, monkeypatch, signal_name, rank_timeout):
    monkeypatch.chdir(tmp_path)
    overrides = [*build_train_overrides(textures), "features=lbp", f"rank_timeout={rank_timeout}"]
    first, second = start_nodes(overrides, function=EXTRACTION, signal=signal_name)
    try:
        status, _, stderr = wait_for_exit(first)
    finally:
        second.kill()
        wait_for_exit(second)
    assert status == 1
    assert "Another rank has exited, or did not respond" in stderr
    assert not Path("a/metrics.json").exists()


def test_find_shared_directory_rejects_node_local_cache(tmp_path, monkeypatch):
    rank_zero_values = iter([tmp_path / "rank 0" / ".probe", True])
    monkeypatch.setattr(
        DistributedContext, "all_gather", lambda self, value: [next(rank_zero_values), value]
    )
    with pytest.raises(InputError, match=r"Rank 1 .* Put SUBCAT_CACHE on a file system"):
        DistributedContext(None, 1, 2).find_shared_directory(tmp_path, "SUBCAT_CACHE")


def test_check_equal_names_differing_rank(monkeypatch):
    monkeypatch.setattr(DistributedContext, "all_gather", lambda self, value: [value, value, "b"])
    with pytest.raises(InputError, match="Ranks 0 and 2 differ in their images"):
        DistributedContext(None, 0, 3).check_equal("a", "their images")


@pytest.mark.parametrize("item_count", [0, 1, 7])
def test_select_shard_partitions_items(item_count):
    items = range(item_count)
    shards = [DistributedContext(None, rank, 3).select_shard(items) for rank in range(3)]
    assert sorted(item for shard in shards for item in shard) == list(items)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ({"NODE_RANK": "2"}, "NODE_RANK=2: expected 0 to 1"),
        ({"LOCAL_RANK": "0", "WORLD_SIZE": "4"}, "requires 2 processes, but 4 were started"),
        ({}, "could not connect"),
    ],
)
def test_train_rejects_invalid_cluster(subcat, monkeypatch, variables, expected_message):
    for name, value in (create_node_environments()[0] | variables).items():
        monkeypatch.setenv(name, value)
    result = subcat("train", "nodes=2", "device=cpu", "rank_timeout=0.1", status=1)
    assert expected_message in result.err
