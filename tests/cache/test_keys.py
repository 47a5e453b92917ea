"""Cache keys."""

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.utils.runtime import Runtime


def test_cache_key_depends_on_parts_and_runtime():
    runtimes = None, Runtime.from_device("cpu"), Runtime.from_device("cpu", fused=False)
    part_lists = ["ab"], ["a", "b"], ["b", "a"], [1], ["1"]
    keys = {compute_cache_key(runtime, *parts) for runtime in runtimes for parts in part_lists}
    assert len(keys) == len(runtimes) * len(part_lists)


def test_cache_key_ignores_dictionary_order():
    assert compute_cache_key(None, {"a": 1, "b": 2}) == compute_cache_key(None, {"b": 2, "a": 1})
