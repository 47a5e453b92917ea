"""`subcat cache`: show, trim or clear the cache."""

from argparse import Namespace
from collections.abc import Collection

from subcat_torch.cache.eviction import (
    EVICTABLE_PARTS,
    PERMANENT_PARTS,
    clear_parts,
    evict_to_limit,
    format_size,
    get_size_limit,
    measure_part,
)
from subcat_torch.errors import InputError
from subcat_torch.utils.files import get_cache_root

PART_DESCRIPTIONS = {
    "features": "feature vectors",
    "sketches": "thumbnails and fingerprints",
    "copies": "pairs of near-duplicate images",
    "codebooks": "PCA, mixtures and vocabularies",
    "fits": "the codebooks and folds that subcat fit reuses",
    "attributes": "the SVMs of features=attributes",
    "search": "search indexes",
    "digests": "content digests of image files",
    "datasets": "downloaded datasets; outside the limit",
    "model": "the default attribute model; outside the limit",
}


def run(arguments: Namespace) -> None:
    """Perform `arguments.action` (show, trim or clear), the last on `arguments.parts`."""
    action, parts = arguments.action, arguments.parts
    valid_parts = (*PART_DESCRIPTIONS, "all")
    if invalid_parts := [part for part in parts if part not in valid_parts]:
        raise InputError(
            f"The cache has no part {invalid_parts[0]!r}; expected one of {', '.join(valid_parts)}."
        )
    if parts and action != "clear":
        raise InputError(f"Only clear takes parts, got `{action} {' '.join(parts)}`.")
    if action == "clear":
        _clear_and_report(PART_DESCRIPTIONS if "all" in parts else set(parts) or EVICTABLE_PARTS)
        return
    limit = get_size_limit()
    if action == "trim" and limit is not None and get_cache_root().is_dir():
        evict_to_limit(limit)
    _print_usage(limit)


def _print_usage(limit: int | None) -> None:
    usage = {part: measure_part(part) for part in PART_DESCRIPTIONS}
    print(f"The cache is {get_cache_root()}\n\n{'part':<10} {'files':>9} {'size':>9}")
    for part, (file_count, size) in usage.items():
        print(f"{part:<10} {file_count:>9,} {format_size(size):>9}  {PART_DESCRIPTIONS[part]}")
    used_text = format_size(sum(usage[part].size for part in EVICTABLE_PARTS))
    limit_text = "with no limit" if limit is None else f"of {format_size(limit)}"
    print(f"\nUsed: {used_text} {limit_text}. SUBCAT_CACHE_LIMIT sets the limit.")


def _clear_and_report(parts: Collection[str]) -> None:
    initial_size = sum(measure_part(part).size for part in parts)
    if get_cache_root().is_dir():
        clear_parts(parts)
    remaining_size = sum(measure_part(part).size for part in parts)
    print(f"Freed {format_size(max(0, initial_size - remaining_size))} in {get_cache_root()}")
    if remaining_size:
        size_text = format_size(remaining_size)
        print(f"{size_text} is in use by running jobs, failed verification, or is read-only.")
    if skipped := [p for p in PERMANENT_PARTS if p not in parts and measure_part(p).file_count]:
        command = f"subcat cache clear {' '.join(skipped)}"
        print(f"Not cleared: {' and '.join(skipped)}, which `{command}` removes.")
