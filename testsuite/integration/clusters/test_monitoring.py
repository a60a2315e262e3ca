"""sdiag, and the metrics endpoints on the port that they share with the nodes."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser

import atf
from batchyard.daemon.slurmctld.http import MAX_HEAD_BYTES
from batchyard.daemon.slurmctld.nodes.port_sharing import MAX_HTTP_CONNECTIONS

PAGES = [f"/metrics/{name}" for name in ("jobs", "jobs-users-accts", "nodes", "partitions", "scheduler")]
OTHER = "setpriv --reuid=61101 --regid=61101 --clear-groups"


@pytest.fixture(scope="module", autouse=True)
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    atf.require_config_parameter("SlurmctldPort", port)
    atf.require_config_parameter("MetricsType", "metrics/openmetrics")
    atf.require_config_parameter("GresTypes", "gpu")
    for number in range(2):
        atf.require_tty(number)
    atf.require_config_parameter("Name", {"gpu": {"File": "/dev/tty[0-1]"}}, source="gres")
    atf.require_nodes(1, [("CPUs", 2), ("Gres", "gpu:2")])
    atf.require_slurm_running()
    return port


@pytest.fixture
def get(port):
    def get(path, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.getheader("Content-Type")

    return get


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=60)


def statistics(prefix=""):
    return json.loads(atf.run_command_output(f"{prefix} sdiag --json", fatal=True, quiet=True))["statistics"]


def rpcs(options=""):
    found = re.findall(
        r"(?m)^\t([A-Z_]+) +\( *(\d+)\) count:(\d+) +ave_time:(\d+) +total_time:(\d+)$",
        atf.run_command_output(f"sdiag {options}", fatal=True),
    )
    return {name: tuple(map(int, numbers)) for name, *numbers in found}


def test_sdiag_and_the_endpoints_count_real_jobs(get):
    assert atf.run_command_output("sdiag --reset", fatal=True) == "Reset scheduling statistics\n"
    atf.run_command("srun false", xfail=True, fatal=True)
    atf.start_job("--gpus=1 -c2")
    atf.submit_job_sbatch("--array=1-3 --gpus=2 --wrap true", fatal=True)
    text, figures = atf.run_command_output("sdiag", fatal=True), statistics()
    for word, count in {"submitted": 5, "started": 2, "completed": 1, "failed": 0, "pending": 3, "running": 1}.items():
        assert re.search(rf"(?m)^Jobs {word}: +{count}$", text)
        assert figures[f"jobs_{word}"] == count
    assert 0 < figures["schedule_cycle_mean"] <= figures["schedule_cycle_max"] <= figures["schedule_cycle_sum"]

    seen = {}
    assert get("/metrics")[1].split() == PAGES
    for path in PAGES:
        status, page, kind = get(path, Accept="application/openmetrics-text;version=1.0.0,text/plain;q=0.5")
        assert (status, kind) == (200, "application/openmetrics-text; version=1.0.0; charset=utf-8")
        families = list(strict_parser.text_string_to_metric_families(page))
        assert {family.type for family in families} == {"gauge"}
        seen |= {each.name: each.value for family in families for each in family.samples}
        _, page, kind = get(path)
        assert kind.startswith("text/plain; version=0.0.4")
        assert [each.name for each in parser.text_string_to_metric_families(page)] == [each.name for each in families]
    wanted = {
        "slurm_jobs_failed": 1,
        "slurm_user_jobs_pending": 3,
        "slurm_nodes_alloc": 1,
        "slurm_node_gpus_alloc": 1,
        "slurm_partition_gpus": 2,
        "batchyard_partition_jobs_gpus_pending": 6,
        "slurm_sdiag_jobs_submitted": 5,
    }
    assert {name: seen[name] for name in wanted} == wanted
    atf.cancel_all_jobs()
    assert statistics()["jobs_canceled"] == 4


def test_sdiag_names_the_longest_pause_and_its_cause():
    atf.run_command("sdiag -r", fatal=True)
    atf.run_command("scontrol show config", fatal=True, quiet=True)
    text = atf.run_command_output("sdiag", fatal=True)
    for label in "Longest", "Most CPU":
        assert re.search(rf"\t{label}: +elapsed:[1-9]\d* +cpu:[1-9]\d* +at .+, cause: \w", text)


def test_sdiag_sorts_and_resets_its_rpcs():
    atf.run_command("sdiag -r && scontrol show licenses && scontrol show licenses && srun true", fatal=True)
    assert rpcs()["REQUEST_LICENSE_INFO"][:2] == (1021, 2)
    for options, column, falling in (("", 1, True), ("-ti", 0, False), ("-T", 2, True), ("--sort-by-time", 3, True)):
        values = [row[column] for row in rpcs(options).values()]
        assert values == sorted(values, reverse=falling)
    assert "REQUEST_LICENSE_INFO" in rpcs("-ra --no-trunc --cluster=test")
    atf.run_command("sdiag -ar", fatal=True)
    assert list(rpcs()) == ["REQUEST_STATS_INFO"]
    assert "No cluster 'other'" in atf.run_command_error("sdiag -M other", fatal=True, xfail=True)


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"HEAD /metrics/jobs?x=1 HTTP/1.0\n\n", 200),
        (b"GET /readyz HTTP/1.1\r\n\r\n", 200),
        (b"GET /metrics/other HTTP/1.1\r\n\r\n", 404),
        (b"POST /metrics/jobs HTTP/1.1\r\n\r\n", 405),
        (b"\x16\x03\x01\x00\n", 400),
        (b"GET /metrics/jobs HTTP/1.1\r\nCookie: ".ljust(MAX_HEAD_BYTES, b"x"), 431),
    ],
    ids=["head", "probe", "unknown", "post", "junk", "huge"],
)
def test_every_request_gets_its_status(port, request_, status):
    with connect(port) as sock:
        sock.sendall(request_)
        head, _, body = sock.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert bool(body) != request_.startswith(b"HEAD")


def test_stalled_clients_keep_nobody_out(port, get):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(port)) for _ in range(MAX_HTTP_CONNECTIONS + 1)]
        assert stalled[0].recv(1) == b""
        stalled[-1].sendall(b"GET /metrics/jobs HT")
        stalled[-2].sendall(b"\xff not the link")
        assert get("/metrics/nodes")[0] == 200
        atf.run_command("srun true", fatal=True)
        stalled[-1].sendall(b"TP/1.1\r\n\r\n")
        assert stalled[-1].makefile("rb").read().endswith(b"# EOF\n")


def test_a_large_launch_reaches_its_node_whole():
    padding = "".join(f"# {number:0100}\n" for number in range(30_000))
    output = atf.run_batch("", f'cmp "$0" job.sh && echo same\n{padding}')
    assert output == "same\n"


def test_private_data_closes_the_endpoints_and_jwt_is_refused_by_name(get):
    steps = [
        ("PrivateData", "jobs", "PrivateData needs JWT"),
        ("MetricsParameters", "ignore_private_data", None),
        ("MetricsAuthUsers", "root", "MetricsAuthUsers needs JWT"),
    ]
    for key, value, refusal in steps:
        atf.set_config_parameter(key, value)
        for path in PAGES:
            status, text, _ = get(path, Authorization="Bearer anything")
            assert (status == 403 and refusal in text) if refusal else status == 200
    if os.getuid() == 0 and shutil.which("setpriv") and not atf.run_command_exit(f"{OTHER} env sdiag -V"):
        assert [each["user_id"] for each in statistics(OTHER)["rpcs_by_user"]] == [61101]
        assert "Access/permission denied" in atf.run_command_error(f"{OTHER} sdiag -r", fatal=True, xfail=True)
    for key, _, _ in steps:
        atf.require_config_parameter(key, None)


def test_reconfigure_switches_them_off_and_on_under_a_running_job(port, get):
    job = atf.start_job("")
    for number, kind in enumerate((None, "metrics/openmetrics")):
        atf.make_bash_script(prolog := Path(f"prolog{number}").resolve(), f"echo export READ={number}")
        atf.require_config_parameter("TaskProlog", prolog)
        atf.set_config_parameter("MetricsType", kind)
        if kind:
            assert "\nslurm_jobs_running 1\n" in get("/metrics/jobs")[1]
        else:
            with connect(port) as sock:
                assert sock.recv(1) == b"\xff"  # ZeroMQ speaks first
        reread = f"srun --jobid={job} printenv READ"
        atf.repeat_until(lambda line=reread: atf.run_command_output(line), f"{number}\n".__eq__, fatal=True)


def test_a_shutdown_reaches_the_nodes_through_the_shared_port():
    atf.cancel_all_jobs()
    atf.run_command("scontrol shutdown", fatal=True)
    atf.repeat_until(lambda: not (atf.cluster_path / "run/slurmd-node1.pid").exists(), fatal=True)
