import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, generate_grain, parse_csv_rows, save_image

from subcat_torch import TextureClassifier
from subcat_torch.attributes import index
from subcat_torch.data import image
from subcat_torch.model import serialization

QUERY = "--words=zig zag"


def record_calls(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


def parse_paths(result):
    return [row["path"] for row in parse_csv_rows(result)]


def test_indexed_search_reads_no_image_and_loads_no_model(search, monkeypatch):
    Path("new/bad.jpg").write_text("no image")
    files = sorted(Path("new").rglob("*"))
    first = search(QUERY)
    assert "Skipped: new/bad.jpg" in first.err
    assert sorted(Path("new").rglob("*")) == files
    monkeypatch.setattr(serialization, "load_model", None)
    reads = record_calls(monkeypatch, index, "read_bytes")
    assert search(QUERY) == first
    assert parse_paths(search("--like=new/a/51.png"))[0] == "new/a/51.png"
    assert len(parse_paths(search(QUERY, directory="new/c"))) == 3
    assert not reads


def test_indexed_search_skips_slow_imports(search, word_model):
    search(QUERY)
    script = """
import sys
from subcat_torch.cli.command import main
main()
assert not {"subcat_torch.model.texture_model", "timm", "scipy", "sklearn"} & set(sys.modules)
"""
    arguments = "search", Path("new").absolute(), QUERY, "--model", word_model
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=ROOT, check=True)


def test_index_detects_changes_and_decodes_only_new_content(search, monkeypatch):
    changed = save_image("new/changed.bmp", generate_grain(0, 70))
    search(QUERY)
    status = changed.stat()
    save_image(changed, generate_grain(2, 70))
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    save_image("new/added.png", generate_grain(2, 71))
    Path("new/c/50.png").unlink()
    Path("new/c/51.png").rename("new/renamed.png")
    decodes = record_calls(monkeypatch, image, "decode_image")
    paths = parse_paths(search(QUERY, "--top=4"))
    assert set(paths) == {"new/changed.bmp", "new/added.png", "new/renamed.png", "new/c/52.png"}
    assert len(decodes) == 2


def test_index_rereads_recently_written_files(search, monkeypatch):
    monkeypatch.setattr("subcat_torch.cache.digests.MIN_FILE_AGE_SECONDS", 1000)
    search(QUERY)
    reads = record_calls(monkeypatch, index, "read_bytes")
    search(QUERY)
    assert len(reads) == 9


def test_index_does_not_store_file_that_changes_during_indexing(search, monkeypatch):
    path, load_model = Path("new/a/50.png"), serialization.load_model
    content = path.read_bytes()

    def load_model_and_change_file(*arguments):
        save_image(path, generate_grain(2, 70))
        return load_model(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(serialization, "load_model", load_model_and_change_file)
        assert "new/a/50.png changed while" in search("--map").err
    path.write_bytes(content)
    assert str(path) in parse_paths(search("--words==lined", "--top=3"))


def test_index_is_separate_for_each_model_and_range(search, word_model, monkeypatch):
    save_image("new/12-bit.png", generate_grain(2, 70).astype("uint16") * 16)
    first = search(QUERY)
    assert "--range" in first.err
    assert search(QUERY) == first
    assert "new/12-bit.png" in parse_paths(search(QUERY, "--range=4095", "--html=sheet.html"))
    shutil.copy(word_model, "copy")
    decodes = record_calls(monkeypatch, image, "decode_image")
    search(QUERY, "--model=copy")
    assert not decodes
    TextureClassifier.load(word_model, range=4095).save("copy")
    assert not search(QUERY, "--model=copy").err


def test_index_keeps_results_after_interrupt(search, monkeypatch):
    monkeypatch.setattr(index, "MAX_BATCH_SIZE", 3)
    decode_image, sixth_content = image.decode_image, Path("new/b/52.png").read_bytes()

    def decode_or_interrupt(content, version):
        if content == sixth_content:
            raise KeyboardInterrupt
        return decode_image(content, version)

    with monkeypatch.context() as patch:
        patch.setattr(image, "decode_image", decode_or_interrupt)
        search(QUERY, status=130)
    decodes = record_calls(monkeypatch, image, "decode_image")
    assert len(parse_paths(search(QUERY))) == 9
    assert len(decodes) == 4


@pytest.mark.parametrize("damage", ["truncate", "overwrite"])
def test_index_recovers_from_any_damaged_shard(search, cache, damage):
    Path("new/bad.jpg").write_text("no image")
    queries = QUERY, "--like=new/a/50.png"
    expected = list(map(search, queries))
    shards = {path: path.read_bytes() for path in cache.glob("*/*/*.safetensors")}
    assert len({path.parent for path in shards}) == 5  # the index's namespaces, and the digests
    for path, content in shards.items():
        remainder = b"" if damage == "truncate" else bytes([content[-9] ^ 1]) + content[-8:]
        for other in path.parent.iterdir():
            other.unlink()
        path.write_bytes(content[:-9] + remainder)
        assert list(map(search, queries)) == expected


def test_search_succeeds_when_index_exceeds_cache_limit(search, cache, monkeypatch):
    expected = search("--like=new/a/50.png").out
    shutil.rmtree(cache)
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "1kB")
    assert search("--like=new/a/50.png").out == expected
