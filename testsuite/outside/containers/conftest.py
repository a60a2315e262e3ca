"""Images that are built from busybox, a registry on loopback that serves them, and clusters with an ordinary user."""

import hashlib
import http.server
import io
import json
import os
import pwd
import re
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import psutil
import pytest

import atf


def documented_oci_conf():
    page = Path(__file__).parents[3] / "docs/admin/containment.md"
    return re.search(r"```\n(RunTimeRun=.*?)```", page.read_text(), re.DOTALL)[1]


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def tar_of(files):
    """`files` has the content of each file, the target of each link as a string, and None for each directory."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if content is None:
                entry.type = tarfile.DIRTYPE
                entry.uid = 5  # real images have files of several owners
            elif isinstance(content, str):
                entry.type = tarfile.SYMTYPE
                entry.linkname = content
            else:
                entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content) if entry.size else None)
    return buffer.getvalue()


class Image:
    """Its file /release holds `release`."""

    def __init__(self, release="one", work_dir=""):
        busybox = shutil.which("busybox")
        applets = set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}
        self.layer = tar_of(
            dict.fromkeys(["bin", "dev", "etc", "proc", "sys", "tmp", "workspace"])
            | {"bin/busybox": Path(busybox).read_bytes(), "release": f"{release}\n".encode()}
            | {"etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n", "etc/group": b"root:x:0:\n"}
            | {f"bin/{name}": "busybox" for name in sorted(applets)}
        )
        self.variables = ["PATH=/bin", "A=image", "B=image", "CUDA_VISIBLE_DEVICES=7", "SLURM_PROCID=7"]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "os": "linux",
            "config": {"Env": self.variables, "WorkingDir": work_dir, "Entrypoint": ["false"]},
            "rootfs": {"type": "layers", "diff_ids": [digest(self.layer)]},
        }
        self.config = json.dumps(config).encode()

    def write_archive(self, path):
        manifest = [{"Config": "config.json", "RepoTags": ["localhost/test:1"], "Layers": ["layer.tar"]}]
        files = {"layer.tar": self.layer, "config.json": self.config, "manifest.json": json.dumps(manifest).encode()}
        path.write_bytes(tar_of(files))

    def write_directory(self, path):
        path.mkdir(parents=True)
        subprocess.run(["tar", "-x", "--no-same-owner", "-C", path], input=self.layer, check=True)

    def write_bundle(self, path):
        self.write_directory(path / "rootfs")
        subprocess.run(["crun", "spec", "--rootless"], cwd=path, check=True)
        config = json.loads((path / "config.json").read_text())
        config["process"] |= {"env": self.variables, "cwd": "/workspace"}
        config["mounts"].append({"destination": "/tmp", "type": "bind", "source": "/tmp", "options": ["rbind"]})
        (path / "config.json").write_text(json.dumps(config))


class Registry(http.server.ThreadingHTTPServer):
    """Serves images by name. A request for the image `stalled` gets no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RegistryHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.documents = {"/v2/": b"{}"}
        self.requests = []
        self.is_closing = threading.Event()

    def push(self, name, image):
        """Returns the image's name, as pyxis writes it."""

        def describe(data, kind):
            self.documents[f"/v2/{name}/blobs/{digest(data)}"] = data
            return {"mediaType": f"application/vnd.oci.image.{kind}", "size": len(data), "digest": digest(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": RegistryHandler.MANIFEST,
            "config": describe(image.config, "config.v1+json"),
            "layers": [describe(image.layer, "layer.v1.tar")],
        }
        data = json.dumps(manifest).encode()
        for reference in ("latest", digest(data)):
            self.documents[f"/v2/{name}/manifests/{reference}"] = data
        return f"{self.address}#{name}"

    def downloads(self, name, image):
        return self.requests.count(f"GET /v2/{name}/blobs/{digest(image.layer)}")


class RegistryHandler(http.server.BaseHTTPRequestHandler):
    MANIFEST = "application/vnd.oci.image.manifest.v1+json"

    def handle(self):
        if self.rfile.peek(1)[:1] != b"\x16":  # clients try TLS first
            super().handle()
        else:
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        if self.path.startswith("/v2/stalled/"):
            self.server.is_closing.wait()
            return
        unknown = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        data = self.server.documents.get(self.path, unknown)
        self.send_response(404 if data is unknown else 200)
        self.send_header("Content-Type", self.MANIFEST if "/manifests/" in self.path else "application/octet-stream")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Docker-Content-Digest", digest(data))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Site:
    """A virtual cluster of two nodes with two GPUs each, and an ordinary user with a home, an image and a bundle."""

    def __init__(self, user, root, is_run_by_root):
        self.user = user
        self.root = root
        self.home = root / "home"
        self.directory = root / "c" if is_run_by_root else self.home / "c"
        self.spool = self.directory / "spool"
        self.as_user = f"env -u XDG_CONFIG_HOME HOME={self.home}"
        if os.getuid() == 0:
            self.as_user = f"setpriv --reuid={user.pw_uid} --regid={user.pw_gid} --init-groups {self.as_user}"
        self._as_administrator = "" if is_run_by_root else self.as_user
        self.crun = f"crun --rootless=true --cgroup-manager=disabled --root={self.home}/crun"

    def start(self):
        if atf.run_command_exit(f"{self.as_user} unshare -Urm sbatch -V"):
            pytest.skip("an ordinary user cannot run this Python in a user namespace")
        options = "--nodes 2 --cpus 2 --memory 2000 --gpus 2 --constrain-devices --conf KillWait=5"
        self.administer(f"batchyard up --dir {self.directory} {options}")

    def administer(self, command):
        atf.run_command(f"{self._as_administrator} {command}", fatal=True)

    def configure(self, file, text):
        (self.directory / "etc" / file).write_text(text)
        self.administer("scontrol reconfigure")

    def run(self, command, **options):
        return atf.run_command(f"{self.as_user} {command}", **options)

    def output(self, command, **options):
        return self.run(command, fatal=True, **options)["stdout"]

    def submit(self, arguments):
        return int(self.output(f"sbatch --parsable {arguments}"))

    def check_two_node_gpu_job(self, runtime):
        """Each task says which of its node's GPUs it can open. The first job has taken node1's first."""
        holder = self.submit("-w node1 --gpus=1 --mem=100 --wrap 'sleep 600'")
        atf.repeat_until(lambda: self.output(f"squeue -h -t R -j {holder}"), fatal=True)
        opened = f"cd {self.directory}/dev/$SLURMD_NODENAME; for gpu in *; do cat $gpu 2>/dev/null && echo $gpu; done"
        look = f"echo $SLURMD_NODENAME $SLURM_PROCID $(cat /release) $CUDA_VISIBLE_DEVICES $({opened})"
        output = self.output(f"srun -N2 --gpus-per-node=1 --mem=500 {self.options(runtime)} sh -c '{look}'")
        self.output(f"scancel {holder}")
        assert sorted(output.splitlines()) == ["node1 0 one 0 gpu1", "node2 1 one 0 gpu0"]
        self.check_nothing_is_left()

    def check_nothing_is_left(self):
        atf.repeat_until(lambda: not self.output("squeue -h", quiet=True), fatal=True)
        assert not list(self.spool.glob("*/containers/*/scratch/*"))
        assert not list(self.home.glob("crun/*"))
        left = [
            process.info["cmdline"]
            for process in psutil.process_iter(["cmdline", "environ"])
            if (process.info["environ"] or {}).get("BATCHYARD_STEP", "").startswith(str(self.spool))
            or str(self.spool / "node1/containers") in " ".join(process.info["cmdline"] or ())
        ]
        assert not left

    def options(self, runtime):
        """Those that put a job into the test image under this runtime."""
        if not shutil.which(runtime):
            pytest.skip(f"needs {runtime}; .ci/install-container-runtimes installs it")
        if runtime == "crun":
            return f"--container={self.root}/bundle"
        return f"--container-engine={runtime} --container-image={self.root}/image.tar"


@pytest.fixture(scope="session")
def make_image():
    if not shutil.which("busybox") or subprocess.run(["ldd", shutil.which("busybox")], capture_output=True).stdout:
        pytest.skip("needs a static busybox; .ci/install-container-runtimes installs it")
    return Image


@pytest.fixture(scope="session")
def registry():
    with Registry() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.is_closing.set()
        server.shutdown()


@pytest.fixture(scope="session")
def ordinary_user(make_image):
    """Apptainer needs a user with a name. This one has no subordinate ids."""
    if os.getuid() != 0:
        yield pwd.getpwuid(os.getuid())
        return
    name = f"container{os.getpid()}"
    subprocess.run(["useradd", "-M", "-K", "SUB_UID_COUNT=0", "-K", "SUB_GID_COUNT=0", name], check=True)
    yield pwd.getpwnam(name)
    subprocess.run(["userdel", "--force", name], check=True)


@pytest.fixture(autouse=True)
def _cancel_jobs(site):
    yield
    site.output("scancel --me")


@pytest.fixture(scope="module")
def start_site(_module_cluster, ordinary_user, make_image, registry):
    """Gives a function that starts the module's one Site."""
    sites = []

    def start(is_run_by_root):
        if is_run_by_root and os.getuid() != 0:
            pytest.skip("needs root")
        site = Site(ordinary_user, atf.module_tmp_path, is_run_by_root)
        insecure = site.home / ".config/containers/registries.conf"
        insecure.parent.mkdir(parents=True)
        insecure.write_text(f'[[registry]]\nlocation = "{registry.address}"\ninsecure = true\n')
        subprocess.run(["chown", "-R", f"{ordinary_user.pw_uid}:{ordinary_user.pw_gid}", site.home], check=True)
        make_image().write_archive(site.root / "image.tar")
        patch.setenv("SLURM_CONF", str(site.directory / "etc/slurm.conf"))
        sites.append(site)
        site.start()
        if shutil.which("crun"):
            make_image().write_bundle(site.root / "bundle")
            site.configure("oci.conf", documented_oci_conf() + 'EnvExclude="^(SLURM_CONF|EXCLUDED)="\n')
        return site

    with pytest.MonkeyPatch.context() as patch:
        yield start
        for site in sites:
            site.administer(f"batchyard down --dir {site.directory}")
            logs = "".join(path.read_text(errors="replace") for path in site.directory.glob("log/*"))
            subprocess.run(["chmod", "-R", "u+w", site.root])
            assert "Traceback" not in logs, logs
