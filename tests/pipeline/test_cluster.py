"""A real Ray cluster of two nodes and an S3 server, both on loopback."""

import uuid

import fsspec
import psutil
import pytest
from click.testing import CliRunner
from moto.server import ThreadedMotoServer

from cipr.core import CiprError
from cipr.pipeline import Dataset, build, cli, commit, plan
from cipr.pipeline.commit import OWNER, staging
from cipr.support.storage import Storage
from helpers import all_rows, contents
from stopping import RECORDS, SLICE, STEP, Job

RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it would report that they are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps every port on loopback
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    # Without this file a Ray head asks the cloud's metadata service where it runs, even with statistics off.
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patched:
        for name, value in (settings | RAY | {"HOME": str(home)}).items():
            patched.setenv(name, value)
        yield fsspec.filesystem("s3", use_listings_cache=False)
    server.stop()


@pytest.fixture
def job(tmp_path, monkeypatch, s3):
    """Its input is in a bucket, and the local engine has built it into `whole`."""
    monkeypatch.setattr(plan, "SLICE_RECORDS", SLICE)
    job = Job(tmp_path)
    job.bucket = f"s3://{uuid.uuid4().hex}"
    s3.mkdir(job.bucket)
    s3.put_file(tmp_path / "in.jsonl", f"{job.bucket}/logs/in.jsonl")
    job.write(source=f"{job.bucket}/logs/*.jsonl")
    job.whole, job.url = contents(build(job.manifest, tmp_path / "whole").folder), f"{job.bucket}/out"
    job.built()
    return job


def stored(s3, url):
    return {
        path.partition("/out/")[2]: s3.cat_file(path) for path in s3.find(url) if not path.endswith(OWNER)
    }


def test_ray_gives_the_local_bytes_though_a_node_is_killed(job, s3):
    from ray.cluster_utils import Cluster

    node = {"object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False} | node)
    try:
        nodes = [cluster.add_node(num_cpus=1, **node) for _ in range(2)]
        process, worker = job.start_and_hold("--engine", "ray", "--address", cluster.address, out=job.url)
        (job.folder / "probe.py").unlink()  # the nodes are sent the step, and need not see its file
        raylets = {each.all_processes["raylet"][0].process.pid: each for each in nodes}
        assert {
            each.laddr.ip
            for pid in raylets
            for each in psutil.Process(pid).net_connections()
            if each.status == "LISTEN"
        } <= {"127.0.0.1", "::ffff:127.0.0.1"}
        cluster.remove_node(raylets[worker.ppid()], allow_graceful=False)
        if worker.is_running():
            worker.kill()
        job.release()
        _, said = process.communicate(timeout=240)
    finally:
        cluster.shutdown()
    assert process.returncode == 0, said
    assert job.built().count(130) == 2
    assert stored(s3, job.url) == job.whole


def test_ray_starts_on_this_machine_and_reports_a_steps_error(job):
    (job.folder / "probe.py").write_text(
        STEP.replace("return sample", "return 1 / (number - 130) and sample")
    )
    said = job.start("--engine", "ray", "--address", "local").communicate(timeout=240)[1]
    assert "record 131: step probe: ZeroDivisionError" in said and "Traceback" not in said


def test_a_killed_build_on_s3_continues_once_its_lease_has_run_out(job, s3, monkeypatch):
    process, _ = job.start_and_hold("--workers", "1", out=job.url)
    process.kill()
    process.communicate()
    job.release(), job.built()
    monkeypatch.setattr(commit, "BEAT_SECONDS", 0.1)

    dataset = build(job.manifest, job.url, reuse=True)

    assert (stored(s3, job.url), job.built()) == (job.whole, list(range(125, RECORDS)))
    assert all_rows(dataset) == all_rows(Dataset(job.folder / "whole"))
    for command in (["validate", job.url], ["query", job.url, "select count(*) from twins"]):
        assert "199" in CliRunner().invoke(cli.main, command, catch_exceptions=False).stdout


def test_two_builds_cannot_share_a_url(job, monkeypatch):
    monkeypatch.setattr(commit, "BEAT_SECONDS", 0.5)
    with staging(Storage(job.url)), pytest.raises(CiprError, match="another build"):
        build(job.manifest, job.url)
    with pytest.raises(CiprError, match="not a built dataset"):
        build(job.manifest, f"{job.bucket}/logs")


def test_a_wrong_place_is_one_message(job):
    for flags, message in (
        (["--out", "s3://no-such-bucket/out"], "no-such-bucket"),
        (["--out", "nosuch://a/b"], "Protocol not known"),
        (["--out", job.url, "--address", "127.0.0.1:1"], "add --engine ray"),
    ):
        result = CliRunner().invoke(cli.main, ["build", str(job.manifest), *flags], catch_exceptions=False)
        assert (result.exit_code, result.stderr.count("\n")) == (1, 1) and message in result.stderr
