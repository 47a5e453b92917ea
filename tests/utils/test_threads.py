from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from subcat_torch.utils.threads import parallel_map


@pytest.fixture
def three_threads():
    original = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(original)


@pytest.mark.usefixtures("three_threads")
def test_only_the_workers_are_limited_to_one_thread():
    results = parallel_map(lambda item: (item, torch.get_num_threads()), range(50))
    first = next(results)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    assert [first, *results] == [(item, 1) for item in range(50)]


@pytest.mark.usefixtures("three_threads")
def test_an_iterator_is_consumed_only_up_to_the_prefetch_count():
    items = iter(range(10))
    assert next(parallel_map(abs, items, prefetch_count=2)) == 0
    assert next(items) == 3
