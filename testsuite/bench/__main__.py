"""Runs the benchmarks, and prints a row for each figure."""

import argparse
import subprocess
import sys

from bench import commands, core, elastic, policy, scale, stalls, workload

parser = argparse.ArgumentParser("make bench ARGS=", description="Runs the benchmarks that are named, or all.")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help="commands, core, scale, history, growth, policy, elastic or stalls"
)
parser.add_argument(
    "--slurm", metavar="ENV_FILE", help="also time the idle cluster that a shell sees after sourcing this"
)
parser.add_argument("--nodes", type=int, default=10_000)
parser.add_argument("--jobs", type=int, default=1_000_000)
parser.add_argument("--order", choices=("fair", "fifo"), default="fair", help="backfill and fair share, or neither")
parser.add_argument("--only", default="", metavar="TEXT", help="of stalls, only the requests whose names contain this")
options = parser.parse_args()
order = workload.FIFO if options.order == "fifo" else workload.FAIR_SHARE

BENCHMARKS = {
    "commands": lambda: commands.measure(options.slurm),
    "core": lambda: core.measure(options.nodes, options.jobs, order),
    "scale": lambda: scale.measure(options.nodes, options.jobs, order),
    "history": lambda: scale.history(options.jobs),
    "growth": lambda: core.growth(options.nodes // 10, options.jobs, order),
    "policy": lambda: policy.measure(options.nodes // 10, options.jobs // 10),
    "elastic": lambda: elastic.measure(options.jobs // 10),
    "stalls": lambda: stalls.measure(options.nodes // 10, options.jobs // 10, options.only),
}
if unknown := set(options.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {min(unknown)}")
if len(options.names) == 1:
    print(f"\n{options.names[0]}")
    for label, *values in BENCHMARKS[options.names[0]]():
        print(f"  {label:60}" + "".join(f"{value:12,.1f}" for value in values), flush=True)
else:  # each in a fresh process, so that one's memory does not count in the next
    settings = [f"--{name}={value}" for name, value in vars(options).items() if name != "names" and value]
    for name in options.names or BENCHMARKS:
        subprocess.run([sys.executable, "-m", "bench", name, *settings], check=True)
