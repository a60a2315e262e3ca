"""A random slurm.conf with its accounts, and random edits of it."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from batchyard.conf.files.load import load

USERS = {"ann": "red", "bob": "red", "cat": "blue"}  # with their accounts
QOS = "normal", "spare", "urgent"
_PREEMPT_MODES = "CANCEL", "REQUEUE", "REQUEUE", "SUSPEND", "SUSPEND"
_NODE_COUNTS = {(3, 4): 74, (5, 10): 21, (11, 30): 3.5, (31, 100): 1.5}  # ranges, with their weights
_NODE_HARDWARE = (
    {"CPUs": 4, "RealMemory": 4000},
    {"CPUs": 8, "RealMemory": 8000, "Gres": "gpu:2", "Features": "fast"},
    {"CPUs": 8, "RealMemory": 8000, "Gres": "gpu:4"},
)
_SETTINGS = {
    "SchedulerType": ("sched/backfill",) * 4 + ("sched/builtin",),
    "SchedulerParameters": ("", "", "bf_plan_depth=1", "bf_plan_depth=2", "bf_plan_depth=1,bf_max_job_test=3"),
    "PreemptType": ("", "preempt/partition_prio", "preempt/partition_prio", "preempt/qos"),
    "PreemptMode": _PREEMPT_MODES,
    "PreemptExemptTime": ("", "", "", "2"),
    "PreemptParameters": ("", "", "reclaim_licenses", "youngest_first"),
    "MinJobAge": (2, 2, 60, 300),
    "Licenses": ("cad:3", "cad:3", "cad:2"),
    "PriorityWeightFairshare": (0, 0, 1000),
    "PriorityWeightAge": (0, 0, 0, 1000),
    "Epilog": ("", "", "", "/hook"),
    "Prolog": ("", "", "", "", "/hook"),
}
_PARTITION_KEYS = {
    "PriorityTier": (1, 2, 3),
    "PreemptMode": ("", "", "", "OFF", *_PREEMPT_MODES),
    "GraceTime": (0, 0, 20, 120),
    "OverSubscribe": ("NO", "NO", "NO", "FORCE:1", "FORCE:2", "YES:2"),
    "MaxTime": ("", "", "", "30"),
    "State": ("UP",) * 30 + ("DOWN",),
}


@dataclass
class RandomConf:
    settings: dict = field(default_factory=dict)
    nodes: dict = field(default_factory=dict)  # the keys of each
    partitions: dict = field(default_factory=dict)
    node_types: dict = field(default_factory=dict)
    preempt_condition: str = ""  # PRIORITY or WITHIN, to add to the cluster's PreemptMode
    last_node_number: int = 0

    def config(self):
        settings = {"ClusterName": "ref", "SlurmctldHost": "localhost", "GresTypes": "gpu", "SlurmdTimeout": 0}
        settings |= {"PriorityMaxAge": 60, "ReturnToService": 2} | self.settings
        condition = self.preempt_condition
        if not settings["PreemptType"]:
            del settings["PreemptMode"]
        elif condition == "PRIORITY" or (condition and settings["PreemptType"] == "preempt/qos"):
            settings["PreemptMode"] += f",{condition}"
        lines = [_line({key: value}) for key, value in settings.items()]
        alike = {}
        for name, keys in self.nodes.items():
            alike.setdefault(_line(keys), []).append(name)
        lines += [f"NodeName={','.join(names)} {keys}" for keys, names in alike.items()]
        lines += [_line({"NodeType": name} | keys) for name, keys in self.node_types.items()]
        for name, keys in self.partitions.items():
            members = [each for each in keys["Nodes"] if each in self.nodes or each in self.node_types]
            keys = keys | {"Nodes": ",".join(members) or "ALL"}
            if settings["PreemptType"] != "preempt/partition_prio":
                del keys["PreemptMode"]
            lines.append(_line({"PartitionName": name} | keys))
        with tempfile.NamedTemporaryFile("w", suffix=".conf") as file:
            Path(file.name).write_text("\n".join(lines).replace("SUSPEND", "SUSPEND,GANG", 1) + "\n")
            return load(file.name).config

    def add_node(self, random):
        self.last_node_number += 1
        self.nodes[f"n{self.last_node_number}"] = dict(random.choice(_NODE_HARDWARE))

    def add_partition(self, random, name):
        everything = [*self.nodes, *self.node_types]
        members = random.sample(everything, random.randint(1, len(everything))) if random.random() < 0.3 else []
        self.partitions[name] = {"Nodes": members} | {key: random.choice(each) for key, each in _PARTITION_KEYS.items()}

    def add_node_type(self, random, name):
        keys = {"Provider": "command", "Program": "/provide", "MaxNodes": random.randint(1, 3), "IdleTime": 60}
        self.node_types[name] = keys | random.choice(_NODE_HARDWARE)

    def edit(self, random, shared_cpus):
        """Adds, shrinks or removes one thing. While jobs share CPUs, the partitions that let them stay as they are."""
        node = random.choice(list(self.nodes))
        partition = random.choice(list(self.partitions))
        match random.choice(("setting", "setting", "partition", "partition", "node", "node", "hardware", "type", "")):
            case "setting":
                key = random.choice(list(_SETTINGS))
                self.settings[key] = random.choice(_SETTINGS[key])
            case "partition" if not shared_cpus:
                name = random.choice(("p1", "p2", "p3"))
                if name in self.partitions and len(self.partitions) > 1 and random.random() < 0.3:
                    del self.partitions[name]
                else:
                    self.add_partition(random, name)
            case "partition":
                self.partitions[partition]["State"] = random.choice(("UP", "DOWN", "DRAIN"))
            case "node" if len(self.nodes) > 3 and random.random() < 0.6:
                del self.nodes[node]
            case "node":
                self.add_node(random)
            case "hardware":
                key, values = random.choice((("CPUs", (2, 6)), ("RealMemory", (2000, 9000)), ("Gres", ("gpu:1", ""))))
                self.nodes[node][key] = random.choice(values)
            case "type" if self.node_types and random.random() < 0.5:
                self.node_types.popitem()
            case "type":
                self.add_node_type(random, "cloud")


def _line(keys):
    return " ".join(f"{key}={value}" for key, value in keys.items() if value != "")


def random_conf(random):
    conf = RandomConf({key: random.choice(values) for key, values in _SETTINGS.items()})
    conf.settings["SelectTypeParameters"] = random.choice(("CR_CPU", "CR_CPU_Memory"))
    conf.settings["AccountingStorageEnforce"] = random.choice(("", "limits"))
    ((min_nodes, max_nodes),) = random.choices(list(_NODE_COUNTS), _NODE_COUNTS.values())
    for _ in range(random.randint(min_nodes, max_nodes)):
        conf.add_node(random)
    if random.random() < 0.2:
        conf.add_node_type(random, "cloud")
    for name in ("p1", "p2", "p3")[: random.choice((1, 2, 2, 3, 3, 3))]:
        conf.add_partition(random, name)
    conf.preempt_condition = random.choice(("", "", "", "", "", "PRIORITY", "WITHIN"))
    return conf


def account_commands(random):
    """The lines of sacctmgr that make the accounts, the QOS and the users."""
    yield "add account red,blue"
    for name in QOS[1:]:
        mode = random.choice(("cluster", *_PREEMPT_MODES))
        grace_time = random.choice((0, 0, 30))
        yield f"add qos {name} PreemptMode={mode} GraceTime={grace_time}"
    yield "modify qos normal set Preempt=spare"
    yield "modify qos urgent set Preempt=spare,normal Priority=5"
    for user, account in USERS.items():
        yield f"add user {user} Account={account} QOS={','.join(QOS)} Fairshare={random.choice((1, 5))}"


def limit_command(random):
    amount = random.choice((1, 2, 4, -1))
    qos = random.choice(QOS)
    return random.choice(
        (
            f"modify qos {qos} set MaxJobsPerUser={amount}",
            f"modify qos {qos} set MaxTRESPerUser=gres/gpu={amount}",
            f"modify qos {qos} set GrpTRES=cpu={max(-1, 6 * amount)}",
            f"modify account {random.choice(('red', 'blue'))} set GrpJobs={amount}",
        )
    )
