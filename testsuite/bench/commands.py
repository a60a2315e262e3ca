"""Times a cluster through Slurm's commands alone, so that the same code can time a real Slurm."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROUNDS = 3


class Driver:
    """`env` is a file for a shell to source. The cluster is idle, runs on this machine, and has GPUs."""

    def __init__(self, env, directory):
        dump = subprocess.check_output(["bash", "-c", '. "$0" && env -0', env])
        self.environ = dict(line.split("=", 1) for line in os.fsdecode(dump).split("\0") if line)
        self.directory = Path(directory)
        self.marks = Path(directory, "marks")

    def run(self, program, *arguments):
        argv = [shutil.which(program, path=self.environ["PATH"]), *arguments]
        return subprocess.run(argv, env=self.environ, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout

    def milliseconds(self, *argv, times=30):
        """The median time that the command takes."""

        def once():
            began = time.perf_counter()
            self.run(*argv)
            return (time.perf_counter() - began) * 1000

        return statistics.median(once() for _ in range(times))

    def script(self, body, name="job"):
        """`mark` in the body records the time."""
        path = self.directory / name
        path.write_text(f"#!/bin/bash\nmark() {{ echo $EPOCHREALTIME >> '{self.marks}'; }}\n{body}\n")
        path.chmod(0o755)
        return str(path)

    def submit(self, *arguments):
        self.run("sbatch", "--job-name=bench", "--output=/dev/null", *arguments)

    def wait_for_marks(self, count):
        """Waits for this many marks and an empty queue. Gives the times of the marks, in order."""
        while not self.marks.exists() or self.marks.read_text().count("\n") < count:
            time.sleep(0.05)
        found = sorted(float(line.replace(",", ".")) for line in self.marks.read_text().split())
        self.marks.unlink()
        self.clear()
        return found

    def clear(self):
        self.run("scancel", "--name=bench")
        while self.run("squeue", "--noheader", "--name=bench"):
            time.sleep(0.1)


def array(driver, count=300):
    script = driver.script("mark")
    began = time.time()
    driver.submit(f"--array=1-{count}", script)
    return count / (driver.wait_for_marks(count)[-1] - began)


def single_jobs(driver, count=150):
    script = driver.script("mark")
    began = time.time()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: driver.submit(script), range(count)))
    return count / (driver.wait_for_marks(count)[-1] - began)


def submit_to_start(driver):
    script = driver.script("mark")
    delays = []
    for pause in (0.15, 0.35, 0.55, 0.75, 0.95):  # spread over any scheduler's tick
        time.sleep(pause)
        began = time.time()
        driver.submit(script)
        delays.append(driver.wait_for_marks(1)[0] - began)
    return statistics.median(delays) * 1000


def gpu_steps(driver, count=100):
    task = driver.script("mark", "task")
    body = f"mark; seq {count} | xargs -n1 -P4 srun --exact -n1 --gpus=1 {task}"
    driver.submit("-N1", "-n4", "--gpus=4", driver.script(body))
    times = driver.wait_for_marks(count + 1)
    return count / (times[-1] - times[0])


def _median_handover_ms(driver, count):
    """From one holder's end to the next one's start. Each has marked both."""
    times = driver.wait_for_marks(2 * count)
    starts = times[0::2]
    ends = times[1::2]
    return statistics.median(start - end for end, start in zip(ends[:-1], starts[1:], strict=True)) * 1000


def step_handover(driver, count=6):
    task = driver.script("mark; sleep 0.5; mark", "task")
    driver.submit("-n2", "--gpus=1", driver.script(f"srun --exact -n1 --gpus=1 {task} &\n" * count + "wait"))
    return _median_handover_ms(driver, count)


def job_handover(driver, count=6):
    node = driver.run("sinfo", "--noheader", "--Node", "--format=%N").split()[0]
    for _ in range(count):
        driver.submit("--exclusive", "--gpus=1", "--nodelist", node, driver.script("mark; sleep 0.6; mark"))
    return _median_handover_ms(driver, count)


def stdout(driver, megabytes=50):
    (driver.directory / "data").write_bytes((b"x" * 99 + b"\n") * megabytes * 10_000)
    return megabytes * 1000 / driver.milliseconds("srun", "cat", driver.directory / "data", times=3)


def deep_queue(driver):
    driver.submit("--hold", "--array=1-5000", driver.script("true"))
    return driver.milliseconds("squeue", "--array", times=10)


MEASUREMENTS = {
    "python -c pass, ms": lambda driver: driver.milliseconds(sys.executable, "-c", "pass"),
    "one squeue, ms": lambda driver: driver.milliseconds("squeue"),
    "one sbatch, ms": lambda driver: driver.milliseconds("sbatch", "--hold", "--job-name=bench", "--wrap=true"),
    "srun round trip, ms": lambda driver: driver.milliseconds("srun", "true"),
    "submit to start, ms": submit_to_start,
    "GPU hand-over between steps, ms": step_handover,
    "GPU hand-over between jobs, ms": job_handover,
    "array of trivial jobs, per s": array,
    "single jobs from 2 submitters, per s": single_jobs,
    "GPU steps in one allocation, per s": gpu_steps,
    "stdout through srun, MB/s": stdout,
    "squeue -r with 5,000 pending, ms": deep_queue,
}


def measure(other_env=None):
    """A virtual cluster of 2 nodes with 8 CPUs and 4 GPUs each, and the other cluster in turn with it."""
    batchyard = Path(sys.executable).with_name("batchyard")
    with tempfile.TemporaryDirectory() as directory:
        node_options = "--nodes=2", "--cpus=8", "--gpus=4", "--memory=16000"
        subprocess.run(
            [batchyard, "up", f"--dir={directory}/cluster", *node_options], stdout=subprocess.DEVNULL, check=True
        )
        try:
            drivers = [Driver(env, directory) for env in filter(None, (f"{directory}/cluster/env", other_env))]
            for name, measurement in MEASUREMENTS.items():
                values = {driver: [] for driver in drivers}
                for driver in drivers * ROUNDS:
                    values[driver].append(measurement(driver))
                    driver.clear()
                yield name, *map(statistics.median, values.values())
        finally:
            subprocess.run([batchyard, "down", f"--dir={directory}/cluster"], check=True)
