"""Real spark-submit jobs, executor processes and a Spark Connect server, all on loopback."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pyspark
import pytest

import timeloom.jobs
from timeloom.pipeline.formats.dataset import SPLITS, Dataset
from timeloom.pipeline.formats.schema import TimelineManifest
from timeloom.pipeline.spark import prepare, timeline
from timeloom.pipeline.spark.session.java import java_home
from timeloom.pipeline.storage.artifacts import read_manifest

HOME = Path(pyspark.__file__).parent
pytestmark = pytest.mark.end_to_end

JOBS = Path(timeloom.jobs.__file__).parent
QUICK = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
OPTIONS = {
    "spark.ui.enabled": "false",
    "spark.sql.shuffle.partitions": 4,
    "spark.driver.extraJavaOptions": QUICK,
    "spark.executor.extraJavaOptions": QUICK,
    # A caller's settings must not change the result.
    "spark.sql.ansi.enabled": "false",
    "spark.sql.session.timeZone": "Asia/Tokyo",
}


@contextmanager
def submitted(folder, *arguments):
    environment = os.environ | {
        "JAVA_HOME": str(java_home()),
        "SPARK_HOME": str(HOME),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(folder),
        "PYSPARK_PYTHON": sys.executable,
    }
    options = [part for key, value in OPTIONS.items() for part in ("--conf", f"{key}={value}")]
    command = [HOME / "bin" / "spark-submit", *options, *arguments]
    with psutil.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            yield job
        finally:
            kill(job)


def kill(job):
    with suppress(psutil.NoSuchProcess):
        for process in [*job.children(recursive=True), job]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_executor(process):
    try:
        return "CoarseGrainedExecutorBackend" in " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # Short-lived helpers of Spark come and go.
        return False


def wait_for(job, words):
    seen = []
    for line in job.stdout:
        if words in line:
            return
        seen.append(line)
    pytest.fail(f'the job ended before it said "{words}":\n{"".join(seen[-30:])}')


def contents(folder):
    dataset = Dataset.open(folder)
    rows = {
        split: [pq.read_table(file.path).to_pydict() for file in dataset.files(split)] for split in SPLITS
    }
    return dataset.manifest.model_dump(exclude={"files"}), rows


@pytest.fixture(scope="module")
def log(log_file):
    random = np.random.default_rng(0)
    rows = [
        {
            "mdp_id": f"e{row // 10}",
            "sequence_number": row % 10,
            "state_features": {0: random.normal(), 1: random.exponential()},
            "action": "ab"[row % 2],
            "reward": random.random(),
            "ds": "2026-01-01",
        }
        for row in random.permutation(3000).tolist()
    ]
    return log_file(rows + rows[:5])


@pytest.fixture(scope="module")
def local(spark, log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("local") / "dataset"
    prepare(log, folder)
    return contents(folder)


@pytest.mark.slow
def test_two_executors_give_the_local_result_though_one_is_killed(local, log, tmp_path):
    arguments = [JOBS / "prepare.py", "--input", log, "--output", "dataset", "--result", "result.json"]
    (absent := tmp_path / "absent").mkdir()
    for package in ("torch", "timeloom"):
        (absent / f"{package}.py").write_text("raise ImportError('executors do not have this')")
    cluster = ["--master", "local-cluster[2,1,1024]", "--conf", f"spark.executorEnv.PYTHONPATH={absent}"]
    with submitted(tmp_path, *cluster, *arguments) as job:
        wait_for(job, "Identifying features")
        executors = [each for each in job.children(recursive=True) if is_executor(each)]
        assert len(executors) == 2
        executors[0].kill()
        wait_for(job, "Lost executor")
        job.communicate()
    assert json.loads((tmp_path / "result.json").read_text())["exit_status"] == job.returncode == 0
    np.testing.assert_equal(contents(tmp_path / "dataset"), local)


@pytest.mark.slow
def test_spark_connect_gives_the_local_result(local, log, tmp_path):
    pytest.importorskip("grpc")
    if not any(HOME.glob("jars/spark-connect_*")):
        pytest.skip("this PySpark comes without the server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = [
        *("--conf", "spark.connect.grpc.binding.address=127.0.0.1"),
        *("--conf", f"spark.connect.grpc.binding.port={port}"),
        *("--conf", "spark.log.level=ERROR"),
        *(
            "--class",
            "org.apache.spark.sql.connect.service.SparkConnectServer",
            "--master",
            "local[2]",
            "spark-internal",
        ),
    ]
    flags = ["--input", log, "--output", tmp_path / "dataset", "--master", f"sc://127.0.0.1:{port}"]
    with submitted(tmp_path, *server) as job:
        while not any(each.laddr.port == port for each in job.net_connections()):
            with suppress(psutil.TimeoutExpired):
                pytest.fail(f"the server ended with status {job.wait(0.5)}: {job.stdout.read()[-2000:]}")
        subprocess.run([sys.executable, "-m", "timeloom.jobs", "prepare", *flags], check=True, timeout=600)
    np.testing.assert_equal(contents(tmp_path / "dataset"), local)


@pytest.mark.slow
def test_a_killed_driver_leaves_the_previous_output_whole(spark, log, rows_of, tmp_path):
    output = tmp_path / "timeline"
    timeline(log, output)
    before = read_manifest(output, TimelineManifest), rows_of(output)
    flags = ["--input", log, "--output", output, "--overwrite", "--multi-steps", "2"]
    with submitted(tmp_path, "--master", "local[2]", JOBS / "timeline.py", *flags) as job:
        wait_for(job, "Writing the timeline")
        while not any(output.glob("_staging-*/_spark")):
            with suppress(psutil.TimeoutExpired):
                pytest.fail(f"the job ended with status {job.wait(0.01)} before it could be killed")
        kill(job)
    assert (read_manifest(output, TimelineManifest), rows_of(output)) == before
    timeline(log, output, overwrite=True, multi_steps=2)
    manifest = read_manifest(output, TimelineManifest)
    assert (manifest.multi_steps, len(rows_of(output))) == (2, 3000)
    assert {file.name for file in output.iterdir()} == {*manifest.files, manifest.file_name}
