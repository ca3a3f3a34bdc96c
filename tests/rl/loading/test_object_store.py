"""S3, against servers of the test's own on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import numpy as np
import pytest
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from timeloom.pipeline import DataError, TimeloomError, UsageError
from timeloom.rl import load_policy, train

SECRET = "not-to-be-printed"
SMALL = {"steps": 5, "batch_size": 4, "network": {"hidden": [4]}}


@pytest.fixture
def point_at(monkeypatch):
    def point(port):
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "tester", "secret": SECRET}
        monkeypatch.setitem(
            fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "eu-west-1"}}
        )

    yield point
    S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(point_at):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    point_at(server.get_host_and_port()[1])
    store = fsspec.filesystem("s3")
    store.mkdir("bucket")
    yield store
    store.rm("bucket", recursive=True)
    server.stop()


@contextmanager
def serving(answer):
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": answer, "do_HEAD": answer})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def deny(request):
    request.send_response(403)
    request.send_header("Content-Length", "0")
    request.end_headers()


def test_trains_from_a_bucket_into_a_bucket(bucket, make_dataset, tmp_path):
    columns = {"state": np.eye(8), "action": np.arange(8) % 2, "reward": np.arange(8.0)}
    remote = make_dataset(columns, groups=[3, 5], folder="s3://bucket/data")
    local = train(make_dataset(columns), tmp_path, **SMALL)
    train(remote, "s3://bucket/model", **SMALL | {"steps": 2})
    train(remote, "s3://bucket/model", resume=True, **SMALL)
    assert load_policy("s3://bucket/model").model_id == local["model_id"]
    assert len(bucket.find("bucket/model")) == len([file for file in tmp_path.rglob("*") if file.is_file()])


def test_missing_empty_and_partial_datasets_are_told_apart(bucket, make_dataset, tmp_path):
    make_dataset({"state": [[0]], "action": [0], "reward": [1.0]}, folder="s3://bucket/partial")
    bucket.rm("bucket/partial/train", recursive=True)
    bucket.pipe("bucket/empty/_SUCCESS", b"")
    with pytest.raises(UsageError, match="the path does not exist"):
        train("s3://bucket/missing", tmp_path)
    with pytest.raises(DataError, match=r"it has no manifest\.json"):
        train("s3://bucket/empty", tmp_path)
    with pytest.raises(DataError, match=r"train/part-\w+\.parquet is missing"):
        train("s3://bucket/partial", tmp_path)


def test_denied_access_is_not_a_missing_dataset(point_at, tmp_path):
    with serving(deny) as port:
        point_at(port)
        with pytest.raises(TimeloomError) as caught:
            train("s3://bucket/data", tmp_path)
    assert str(caught.value) == "cannot read s3://bucket/data: access is denied"


def test_a_stalled_store_is_given_up_on(point_at, tmp_path, monkeypatch):
    monkeypatch.setenv("TIMELOOM_STORE_TIMEOUT", "0.3")
    released = threading.Event()
    with serving(lambda request: released.wait(20) and deny(request)) as port:
        point_at(port)
        with pytest.raises(TimeloomError, match=r"no answer in 0\.3 seconds"):
            train("s3://bucket/data", tmp_path)
        released.set()
