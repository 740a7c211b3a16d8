"""Shards from a real local HTTP server and from moto's S3 server, with forked workers."""

import threading
import traceback

import pytest
import torch
from tar_files import number_of, serving, write_shards, write_tar

from headrace import StatefulDataLoader
from headrace.shards import TarShards, _storage

SECRET = "hunter2"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(_storage, "_FIRST_PAUSE_SECONDS", 0.001)
    write_shards(tmp_path)
    with serving(tmp_path) as server:
        server.urls = server.url.replace("//", f"//me:{SECRET}@") + f"/{{00..03}}.tar?key={SECRET}"
        yield server


def in_workers(dataset):
    dataset[0]  # The trainer's own client must not reach a fork.
    loader = StatefulDataLoader(dataset, 4, shuffle=True, num_workers=2, seed=0, timeout=60)
    return sorted(torch.cat(list(loader)).tolist()), loader.state_dict()


def test_over_http_and_no_credentials_are_kept(server, tmp_path):
    dataset = TarShards(server.urls, number_of, index=tmp_path / "index")
    assert len(server.ranges) <= 8  # Each shard is streamed, and its headers cost no request.
    numbers, state = in_workers(dataset)
    assert numbers == list(range(17))
    kept = [f"{path} {path.read_bytes()}" for path in (tmp_path / "index").iterdir()]
    assert SECRET not in repr([kept, state, dataset, TarShards(server.urls)[0]])


def test_neighbours_are_joined_and_the_rest_overlap(server):
    dataset = TarShards(server.urls, number_of)
    together = threading.Barrier(3)
    server.ranges.clear()
    server.misbehave = lambda *_: together.wait(20) and None
    assert dataset.__getitems__(range(17)) == list(range(17))
    assert len(server.ranges) == 3


FAULTS = {
    "busy": lambda data, whole: (503, b""),
    "short": lambda data, whole: (206, data[:-1]),
    "misplaced": lambda data, whole: (206, whole[: len(data)]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_is_retried(server, fault):
    dataset, faults = TarShards(server.urls, number_of), iter([FAULTS[fault]] * 3)
    server.misbehave = lambda *reply: next(faults, lambda *_: None)(*reply)
    assert dataset[8] == 8


@pytest.mark.parametrize(
    ("fault", "text", "requests"),
    [
        (FAULTS["busy"], "status 503", 6),
        (FAULTS["short"], "it is shorter", 6),
        (lambda data, whole: (200, whole), "ignores requests for a range", 1),
        (lambda data, whole: (403, b""), "status 403", 1),
    ],
)
def test_a_lasting_fault_names_the_shard_and_no_credentials(server, fault, text, requests):
    dataset = TarShards(server.urls)
    server.misbehave = fault
    server.ranges.clear()
    with pytest.raises(OSError, match=f"02.tar: .*{text}") as caught:
        dataset[8]
    assert len(server.ranges) == requests
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(FileNotFoundError, match=r"90\.tar") as caught:
        TarShards(server.urls.replace("{00..03}", "90"))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_changed_shard_is_never_read_by_old_offsets(server, tmp_path, has_etags):
    server.has_etags, path = has_etags, tmp_path / "00.tar"
    old, size = TarShards(server.urls), path.stat().st_size
    write_tar(path, [("new.txt", bytes(700)), ("newer.txt", b"two")])
    path.write_bytes(path.read_bytes().ljust(size, b"\0"))
    with pytest.raises(OSError, match="holds other files"):
        old[1]
    assert TarShards(server.urls)[1]["txt"] == b"two"


def test_a_mistake_in_the_options_is_named(server):
    with pytest.raises(OSError, match="unexpected keyword argument 'heders'"):
        TarShards(server.urls, storage_options={"heders": {}})
    with pytest.raises(OSError, match=r"read s4://host/a.tar: .*not known: s4"):
        TarShards(f"s4://me:{SECRET}/{SECRET}@host/a.tar")


def test_from_s3(tmp_path, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        endpoint = "http://{}:{}".format(*server.get_host_and_port())
        keys = {"aws_access_key_id": "me", "aws_secret_access_key": SECRET}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="data")
        write_shards(tmp_path)
        for path in tmp_path.glob("*.tar"):
            client.put_object(Bucket="data", Key=path.name, Body=path.read_bytes())
        options = {"key": "me", "secret": SECRET, "endpoint_url": endpoint}
        numbers, _ = in_workers(TarShards("s3://data/0?.tar", number_of, storage_options=options))
        assert numbers == list(range(17))

        changed = write_tar(tmp_path / "new", [("new.txt", b"text")]).read_bytes()
        client.put_object(Bucket="data", Key="00.tar", Body=changed)
        assert TarShards("s3://data/*.tar", storage_options=options)[0]["txt"] == b"text"
    finally:
        server.stop()
