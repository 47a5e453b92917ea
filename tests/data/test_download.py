"""Dataset downloads, from a local HTTP server."""

import errno
import hashlib
import io
import logging
import shutil
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import load_dataset_settings
from jobs import flip_bit, list_temp_files, start_script, wait_until

from subcat_torch import InputError
from subcat_torch.data import dataset_cache
from subcat_torch.data.download import DownloadError
from subcat_torch.data.layouts import read_dataset
from subcat_torch.utils.manifests import get_manifest_path

FMD = {"image/a/1.jpg": b"1", "image/b/2.jpg": b"2", "mask/a/1.jpg": b"3"}
KTH = {"KTH-TIPS2-b/a/sample_a/1.png": b"1", "KTH-TIPS2-b/b/sample_a/2.png": b"2"}
DTD = {"dtd/images/a/1.jpg": b"1", "dtd/images/b/2.jpg": b"2", "dtd/labels/val1.txt": b""}
DTD |= {"dtd/labels/train1.txt": b"a/1.jpg\n", "dtd/labels/test1.txt": b"b/2.jpg\n"}


def create_archive(name, files):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz" if name.endswith("gz") else "w") as archive:
            for path, content in files.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        self.send_response(self.server.status)
        self.send_header(
            "Content-Length", str(len(self.server.content) + self.server.missing_byte_count)
        )
        self.send_header("Content-Encoding", self.server.encoding)
        self.end_headers()
        self.wfile.write(self.server.content)
        self.server.can_close.wait(60)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ArchiveHandler) as http_server:
        http_server.request_count, http_server.status, http_server.missing_byte_count = 0, 200, 0
        http_server.encoding = "identity"
        http_server.can_close = threading.Event()
        http_server.can_close.set()
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.can_close.set()
        http_server.shutdown()


def serve_archive(server, dataset, name, files):
    server.content = create_archive(name, files)
    url = f"http://127.0.0.1:{server.server_port}/{name}"
    digest = hashlib.sha256(server.content).hexdigest()
    return load_dataset_settings(dataset, archive={"url": url, "sha256": digest})


@pytest.mark.parametrize(
    "case", [("fmd", "FMD.zip", FMD), ("kth_tips2b", "kth.tar", KTH), ("dtd", "dtd.tar.gz", DTD)]
)
def test_concurrent_jobs_download_once(server, case):
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(read_dataset, [serve_archive(server, *case)] * 4))
    assert all([p.read_bytes() for p in dataset.paths] == [b"1", b"2"] for dataset in datasets)
    assert server.request_count == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"content": b"other"}, "SHA-256"),
        ({"missing_byte_count": 9}, "IncompleteRead"),
        ({"status": 404}, "404"),
    ],
)
def test_failed_download_leaves_no_files_and_can_be_retried(server, cache, fault, message):
    settings = serve_archive(server, "fmd", "FMD.zip", FMD)
    valid_state = {name: getattr(server, name) for name in fault}
    vars(server).update(fault)
    with pytest.raises(DownloadError, match=message):
        read_dataset(settings)
    assert not list((cache / "datasets").iterdir())
    vars(server).update(valid_state)
    assert read_dataset(settings).labels == ["a", "b"]


def test_offline_download_names_archive_path(server, cache):
    settings, archive_path = (
        serve_archive(server, "fmd", "FMD.zip", FMD),
        cache / "datasets" / "FMD.zip",
    )
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=f"save it as {archive_path}"):
        read_dataset(settings)
    archive_path.write_bytes(b"something else")
    with pytest.raises(InputError, match="SHA-256"):
        read_dataset(settings)
    archive_path.write_bytes(server.content)
    assert read_dataset(settings).labels == ["a", "b"]


def test_unpacking_stays_inside_dataset_directory(server, cache):
    with pytest.raises(InputError, match="Cannot unpack"):
        read_dataset(serve_archive(server, "kth_tips2b", "kth.tar", KTH | {"../escaped": b""}))
    directory = read_dataset(
        serve_archive(server, "fmd", "FMD.zip", FMD | {"../escaped": b""})
    ).root.parent
    assert list(cache.rglob("escaped")) == [directory / "escaped"]


def test_dataset_directory_is_named_by_checksum_and_used_by_variants(server, cache):
    settings = serve_archive(server, "dtd", "dtd.tar.gz", DTD)
    variant = settings.model_copy(update={"name": "dtd_joint", "variant_of": "dtd"})
    directory = cache / "datasets" / f"dtd-{hashlib.sha256(server.content).hexdigest()[:12]}"
    assert read_dataset(variant).root == read_dataset(settings).root == directory / "dtd" / "images"
    assert server.request_count == 1


def test_unpacking_of_several_archives_is_atomic(cache, tmp_path):
    archives = []
    for n in "12":
        (file := tmp_path / f"{n}.zip").write_bytes(create_archive(".zip", {f"{n}/x.png": b"x"}))
        archives.append({"url": file.as_uri(), "md5": hashlib.md5(file.read_bytes()).hexdigest()})
    settings, second = load_dataset_settings("umd", archive=archives), file.read_bytes()
    file.write_bytes(create_archive(".zip", {"other/x.png": b"x"}))
    with pytest.raises(InputError, match="MD5"):
        read_dataset(settings)
    assert {path.name for path in cache.glob("datasets/[!.]*")} <= {"1.zip"}
    file.write_bytes(second)
    (tmp_path / "1.zip").unlink()  # a verified archive is not downloaded again
    assert read_dataset(settings).labels == ["1", "2"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-1],
        lambda content: content.replace(b"pixels", b"pixelz"),
        lambda content: b"<html>Please log in</html>",
    ],
)
def test_download_rejects_damaged_zip_without_checksum(server, cache, damage):
    content = create_archive(".zip", {f"curetcol/sample0{n}/1.png": b"pixels" for n in (1, 2)})
    url = f"http://127.0.0.1:{server.server_port}/curetcol.zip"
    settings, server.content = load_dataset_settings("curet", archive={"url": url}), damage(content)
    with pytest.raises(InputError, match="not a complete zip"):
        read_dataset(settings)
    assert not list((cache / "datasets").iterdir())
    server.content = content
    assert read_dataset(settings).labels == ["sample01", "sample02"]


def test_tar_archive_requires_checksum():
    with pytest.raises(InputError, match="sha256 or md5"):
        load_dataset_settings("curet", archive={"url": "file:///curet.tar"})


DOWNLOAD_SCRIPT = """
import shutil, sys, time
from subcat_torch.data.download import download_dataset
from subcat_torch.config.dataset import Archive
shutil.copyfileobj = lambda source, target, *rest: time.sleep(60)  # unpacking hangs
download_dataset("fmd", [Archive(url=sys.argv[1], sha256=sys.argv[2])])
"""


def read_images(settings):
    return [path.read_bytes() for path in read_dataset(settings).paths]


@pytest.mark.parametrize("stage", ["download", "unpacking"])
def test_download_recovers_from_killed_job(server, cache, stage):
    settings = serve_archive(server, "fmd", "FMD.zip", FMD)
    if stage == "download":
        server.missing_byte_count = 9
        server.can_close.clear()
    temp_pattern = ".*.partial" if stage == "download" else ".*.partial/image/a/1.jpg"
    with start_script(DOWNLOAD_SCRIPT, settings.archive[0].url, settings.archive[0].sha256) as job:
        wait_until(
            lambda: server.request_count and any(map(Path.is_file, cache.glob(f"*/{temp_pattern}")))
        )
        job.kill()
    assert list_temp_files(cache)
    server.missing_byte_count = 0
    server.can_close.set()
    assert read_images(settings) == [b"1", b"2"]
    assert server.request_count == (2 if stage == "download" else 1)
    assert not list_temp_files(cache)


@pytest.mark.parametrize("stage", ["download", "unpacking"])
def test_download_reports_full_disk(server, cache, monkeypatch, stage):
    settings, original_open = serve_archive(server, "fmd", "FMD.zip", FMD), Path.open

    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    def open_on_full_disk(path, *arguments, **options):
        file = original_open(path, *arguments, **options)
        if path.suffix == ".partial":
            file.write = raise_disk_full
        return file

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        if stage == "download":
            patch.setattr(Path, "open", open_on_full_disk)
        else:
            patch.setattr(shutil, "copyfileobj", raise_disk_full)
        read_dataset(settings)
    assert str(caught.value).startswith(f"Cannot write {cache / 'datasets'}")
    assert not list_temp_files(cache)
    assert read_images(settings) == [b"1", b"2"]
    assert server.request_count == (2 if stage == "download" else 1)


def test_incomplete_dataset_is_restored(server, cache, caplog, monkeypatch):
    monkeypatch.setattr(dataset_cache.logger, "handlers", [caplog.handler])
    settings = serve_archive(server, "fmd", "FMD.zip", FMD)
    first, second = read_dataset(settings).paths
    manifest_path = get_manifest_path(first.parents[2])
    for damage in (
        lambda: first.write_bytes(b""),
        lambda: shutil.rmtree(second.parent),
        lambda: (manifest_path.write_bytes(manifest_path.read_bytes()[:9]), first.write_bytes(b"")),
    ):
        damage()
        assert read_images(settings) == [b"1", b"2"]
        assert "Restored 1 " in caplog.text
        caplog.clear()
    assert server.request_count == 1
    first.unlink()
    (cache / "datasets" / "FMD.zip").write_bytes(flip_bit(server.content, 40))
    assert read_images(settings) == [b"1", b"2"]
    assert server.request_count == 2


def test_dataset_without_manifest_is_not_verified(server, cache):
    settings = serve_archive(server, "fmd", "FMD.zip", FMD)
    get_manifest_path(read_dataset(settings).root.parent).unlink()
    (cache / "datasets" / "FMD.zip").unlink()
    assert read_images(settings) == [b"1", b"2"]
    assert server.request_count == 1


def test_download_ignores_content_encoding(server):
    server.encoding = "gzip"
    assert read_images(serve_archive(server, "dtd", "dtd.tar.gz", DTD)) == [b"1", b"2"]


def test_download_with_progress_bar_respects_umask(server, cache, caplog, tmp_path):
    caplog.set_level(logging.INFO, "subcat_torch")
    assert read_images(serve_archive(server, "fmd", "FMD.zip", FMD)) == [b"1", b"2"]
    (reference_path := tmp_path / "reference").touch()
    assert (cache / "datasets" / "FMD.zip").stat().st_mode == reference_path.stat().st_mode


def test_download_rejects_unsupported_scheme():
    with pytest.raises(DownloadError, match="expected the scheme"):
        read_dataset(load_dataset_settings("curet", archive={"url": "curetcol.zip"}))
