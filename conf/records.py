"""A cluster's configuration, as typed records. Sizes are in MiB and durations in seconds; None means no limit."""

from decimal import Decimal
from math import inf

from msgspec import Struct, field

Amount = int | Decimal  # of a generic resource; exact, also where it is a fraction
Weights = tuple[tuple[str, float], ...]  # by TRES in lower case, such as "gres/gpu"; memory's is for a MiB
Labels = tuple[tuple[str, str], ...]
ANY_FEATURE = ""  # among `dynamic_features`, it takes every dynamic node

LOG_LEVELS = ("quiet", "fatal", "error", "info", "verbose", "debug", "debug2", "debug3", "debug4", "debug5")


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An immutable value that can cross the wire."""


class Gres(Record, frozen=True):
    """An amount of a generic resource. In a request, an empty type matches any."""

    name: str
    type: str = ""
    count: Amount = 1


class Device(Record, frozen=True):
    """One generic resource with an identity: every GPU, and anything else that has a File."""

    name: str
    type: str = ""
    index: int = 0  # among the node's devices of this name
    files: tuple[str, ...] = ()
    cores: tuple[int, ...] = ()  # those that are near it
    links: tuple[int, ...] = ()  # its number of links to each device of the node; -1 for itself
    flags: tuple[str, ...] = ()  # in lower case
    uuid: str = ""
    model: str = ""  # as the driver names it, in lower case and with _ for blanks
    memory: int = 0  # 0 where it is not known
    fault: str = ""  # why it is withdrawn, if it is
    shards: int = 0  # into which it is divided
    mps: int = 0  # its MPS shares


class GresCounter(Record, frozen=True):
    """A generic resource that is only counted."""

    name: str
    type: str = ""
    count: Amount = 1
    no_consume: bool = False
    flags: tuple[str, ...] = ()


class Hardware(Record, frozen=True, cache_hash=True):
    """What a node offers to jobs. Nodes that are alike share one."""

    cpus: int = 1
    boards: int = 1
    sockets: int = 1  # over all boards
    cores_per_socket: int = 1
    threads_per_core: int = 1
    memory: int = 1
    reserved_memory: int = 0  # MemSpecLimit
    tmp_disk: int = 0
    features: tuple[str, ...] = ()
    devices: tuple[Device, ...] = ()
    counters: tuple[GresCounter, ...] = ()
    restricted_cores_per_gpu: int = 0

    @property
    def layout(self) -> tuple[int, int, int]:
        """Sockets, cores and threads, as in Slurm's S:C:T."""
        return self.sockets, self.cores_per_socket, self.threads_per_core


class NodeConf(Record, frozen=True):
    """One node, as a NodeName or NodeType line defines it."""

    name: str
    hostname: str
    address: str
    port: int = 6818
    hardware: Hardware = Hardware()
    gres: str = ""  # as `scontrol show node` prints it
    autodetect: str = "off"
    weight: int = 1
    state: str = "UNKNOWN"  # or CLOUD, DOWN, DRAIN, FAIL, FUTURE
    reason: str = ""
    labels: Labels = ()
    suspend_time: float | None = None  # None leaves it to its partitions, and inf is never
    changeable: tuple[str, ...] = ()  # the features that are active only if the job that woke it named them
    type: str = ""  # the NodeType that it belongs to
    cpu_bind: str = ""  # the default of --cpu-bind
    topology: str | None = None  # its units, as in `fabric:top:s1,racks:b1`; None leaves that to the topologies' file

    def active_features(self, chosen: tuple[str, ...]) -> tuple[str, ...]:
        """Its features, given the changeable ones that were chosen when it was woken."""
        return tuple(name for name in self.hardware.features if name in chosen or name not in self.changeable)

    def path(self, pattern: str) -> str:
        """Expand the path of its spool, pid file or log. A type's nodes may share a host, so theirs always differ."""
        if pattern and self.type and "%n" not in pattern:
            pattern += "-%n"
        return pattern.replace("%n", self.name).replace("%h", self.hostname)


class LaunchTemplate(Record, frozen=True):
    """How the nodes of a type are launched and terminated."""

    provider: str
    options: str = ""
    init_commands: str = ""
    setup_commands: str = ""
    image: str = ""
    run_options: str = ""
    program: str = ""
    outer_conf: str = ""
    outer_commands: str = ""
    lifetime: int | None = None  # MaxTime


class NodeType(Record, frozen=True):
    """A NodeType line: nodes that are launched on demand."""

    name: str
    launch_template: LaunchTemplate = field(name="recipe")
    max_nodes: int
    min_nodes: int = 0
    idle_time: float = 300
    launch_timeout: float = 600
    price: float = 0


def node_name_prefix(type_name: str) -> str:
    """A type's nodes are named by this and a number. After a digit there is a hyphen: a100-1, and not a1001."""
    return f"{type_name}-" if type_name[-1].isdigit() else type_name


class PowerAction(Record, frozen=True):
    """A PowerAction line: a program that ResumeProgram or SuspendProgram can name."""

    name: str
    argv: tuple[str, ...] = field(name="words")
    on_node: bool = False  # Location=slurmd


class NodeSetConf(Record, frozen=True):
    """Some nodes of the conf, and the dynamic ones that have any of these features."""

    name: str
    nodes: tuple[str, ...] = ()
    dynamic_features: tuple[str, ...] = field(default=(), name="joins")


class PartitionConf(Record, frozen=True):
    """A PartitionName line, with any later changes by scontrol."""

    name: str
    nodes: tuple[str, ...] = ()
    default: bool = False
    state: str = "UP"  # or DOWN, DRAIN, INACTIVE
    hidden: bool = False
    root_only: bool = False
    priority_tier: int = 1
    max_time: int | None = None
    default_time: int | None = None
    min_nodes: int = 0
    max_nodes: int | None = None
    exclusive: str = "NO"  # or NODE (also from OverSubscribe=EXCLUSIVE), USER
    default_mem_per_cpu: int | None = None
    default_mem_per_node: int | None = None
    default_mem_per_gpu: int | None = None
    default_cpus_per_gpu: int | None = None
    allow_groups: tuple[str, ...] = ()  # empty admits all
    allow_accounts: tuple[str, ...] = ()
    deny_accounts: tuple[str, ...] = ()
    allow_qos: tuple[str, ...] = ()
    deny_qos: tuple[str, ...] = ()
    qos: str = ""
    job_factor: int = 1  # PriorityJobFactor
    billing_weights: Weights = ()
    requires_reservation: bool = False
    least_loaded: bool = False  # LLN
    preempt_mode: tuple[str, ...] | None = None  # None is the cluster's, and () is OFF
    grace_time: int = 0
    alloc_nodes: tuple[str, ...] = ()  # the hosts that may submit; empty admits all
    alternate: str = ""
    disable_root_jobs: bool = False
    max_cpus_per_node: int | None = None  # for all its jobs together
    max_cpus_per_socket: int | None = None  # for all its jobs together
    max_mem_per_cpu: int | None = None  # if this and the next are both None, the cluster's limits hold
    max_mem_per_node: int | None = None
    oversubscribe: str = "NO"  # or YES:jobs, FORCE:jobs
    over_time_limit: float | None = None  # None is the cluster's, and inf is unlimited
    select_parameters: str = field(default="", name="consumable")  # its SelectTypeParameters, in lower case
    dynamic_features: tuple[str, ...] = field(default=(), name="joins")  # as in NodeSetConf
    power_down_on_idle: bool = False
    suspend_time: float | None = None  # for these three, None is the cluster's and inf is never
    suspend_timeout: float | None = None
    resume_timeout: float | None = None
    min_gpu_share: Decimal | None = None  # None is the cluster's
    topology: str = ""  # empty for the cluster's default
    cpu_bind: str = ""  # the default of --cpu-bind
    shown: tuple[tuple[str, str], ...] = ()  # every key, spelt as `scontrol show partition` prints it


class Settings(Record, frozen=True):
    """The global keys of slurm.conf that have an effect. Lists of flags are in lower case."""

    cluster_name: str = "cluster"
    controller_host: str = "localhost"
    controller_address: str = "localhost"
    controller_port: int = 6817  # 0: no TCP, so all daemons share one host
    communication_parameters: tuple[str, ...] = ()
    controller_parameters: tuple[str, ...] = ()  # SlurmctldParameters
    node_parameters: tuple[str, ...] = ()  # SlurmdParameters
    slurm_user: str = "root"
    private_data: tuple[str, ...] = ("none",)
    state_save_location: str = "/var/spool"
    spool_dir: str = "/var/spool/slurmd"  # %n and %h are expanded by the node, here and in its pid and log files
    controller_pid_file: str = "/var/run/slurmctld.pid"
    node_pid_file: str = "/var/run/slurmd.pid"
    controller_log_file: str = ""
    node_log_file: str = ""
    controller_debug: str = "info"
    node_debug: str = "info"
    select_type: str = "select/cons_tres"
    select_parameters: tuple[str, ...] = ("cr_core_memory",)
    licenses: tuple[Gres, ...] = ()
    task_plugins: tuple[str, ...] = ()  # without "task/"
    default_mem_per_cpu: int | None = None
    default_mem_per_node: int | None = None
    default_mem_per_gpu: int | None = None
    default_cpus_per_gpu: int | None = None
    enforce_part_limits: str = "NO"  # or ALL, ANY
    dependency_parameters: tuple[str, ...] = ()
    backfill: bool = True  # SchedulerType
    backfill_tries: int = 500  # bf_max_job_test, for each set of nodes
    backfill_depth: int = 4  # bf_plan_depth, for each set of nodes
    batch_delay: int = 0  # batch_sched_delay
    preempt_type: str = ""  # or partition_prio, qos
    scheduler_parameters: tuple[str, ...] = ()
    preempt_mode: tuple[str, ...] = ()
    preempt_exempt_time: int | None = None
    preempt_parameters: tuple[str, ...] = ()
    topology_plugin: str = "topology/flat"
    max_mem_per_cpu: int | None = None
    max_mem_per_node: int | None = None
    reservation_over_run: int | None = 0  # minutes
    reservation_prolog: str = ""
    reservation_epilog: str = ""
    enforce: tuple[str, ...] = ()  # AccountingStorageEnforce, with all that it implies
    tracked_tres: tuple[str, ...] = ()  # AccountingStorageTRES
    priority_type: str = "priority/multifactor"
    priority_flags: tuple[str, ...] = ()
    priority_period: int | None = 300
    priority_max_age: int | None = 604800
    priority_favor_small: bool = False
    decay_half_life: int | None = 604800
    usage_reset_period: str = "NONE"
    dampening_factor: int = 1
    weight_age: int = 0
    weight_association: int = 0
    weight_fairshare: int = 0
    weight_size: int = 0
    weight_partition: int = 0
    weight_qos: int = 0
    weight_tres: Weights = ()
    first_job_id: int = 1
    max_array_size: int = 1001
    max_job_count: int = 10000
    max_step_count: int = 40000
    max_tasks_per_node: int = 512
    max_batch_requeue: int = 5
    min_job_age: int = 300
    kill_wait: int = 30
    over_time_limit: int | None = 0
    kill_on_bad_exit: bool = False
    wait_time: int = 0
    job_requeue: bool = True
    job_file_append: bool = False
    requeue_exit: tuple[int, ...] = ()
    requeue_exit_hold: tuple[int, ...] = ()
    disable_root_jobs: bool = False
    node_timeout: int = 300  # SlurmdTimeout; 0 never gives a node up
    return_to_service: int = 0
    mail_program: str = "/bin/mail"
    mail_domain: str = ""
    mpi_default: str = ""
    mpi_ports: tuple[int, int] | None = None  # the first and the last of MpiParams=ports
    bcast_exclude: tuple[str, ...] = ("/lib", "/usr/lib", "/lib64", "/usr/lib64")
    bcast_parameters: tuple[str, ...] = ()  # in the letter case of the conf, since DestDir is a path
    task_plugin_parameters: tuple[str, ...] = ()  # TaskPluginParam
    prolog: tuple[str, ...] = ()  # these four keys may repeat; Prolog and Epilog may hold globs
    epilog: tuple[str, ...] = ()
    controller_prolog: tuple[str, ...] = ()
    controller_epilog: tuple[str, ...] = ()
    prolog_flags: tuple[str, ...] = ()
    prolog_timeout: int | None = None  # PrologTimeout, or else PrologEpilogTimeout
    epilog_timeout: int | None = None
    task_prolog: str = ""
    task_epilog: str = ""
    srun_prolog: str = ""
    srun_epilog: str = ""
    srun_port_range: tuple[int, int] | None = None
    propagate_limits: tuple[str, ...] = ("all",)  # PropagateResourceLimits
    propagate_limits_except: tuple[str, ...] = ()
    sample_interval: int = 30  # JobAcctGatherFrequency's task interval
    gather_parameters: tuple[str, ...] = ()  # JobAcctGatherParams
    node_port: int = 6818  # SlurmdPort: the default for NodeConf.port
    max_node_count: int = 0
    max_elastic_nodes: int | None = None
    feature_plugins: tuple[str, ...] = ()
    reconfig_flags: tuple[str, ...] = ()
    resume_program: str = ""  # these three are paths, or the names of power actions
    resume_fail_program: str = ""
    suspend_program: str = ""
    resume_rate: int = 300  # nodes a minute; 0 is no limit
    suspend_rate: int = 60
    resume_timeout: float = 60
    suspend_timeout: float = 30
    suspend_time: float = inf
    suspend_exc_nodes: tuple[tuple[tuple[str, ...], int | None], ...] = ()  # and how many of them; None is all
    suspend_exc_parts: tuple[str, ...] = ()
    suspend_exc_states: tuple[str, ...] = ()
    metrics_type: str = ""
    metrics_parameters: tuple[str, ...] = ()
    metrics_users: tuple[str, ...] = ()
    launch_parameters: tuple[str, ...] = ()
    interactive_step_options: str = "--interactive --preserve-env --pty $SHELL"
    min_gpu_share: Decimal = Decimal(0)  # the smallest part of a GPU that a job may ask for; 1 allows only whole GPUs


class CgroupConf(Record, frozen=True):
    """The keys of cgroup.conf that have an effect."""

    plugin: str = "autodetect"  # or cgroup/v1, cgroup/v2, disabled
    constrain_devices: bool = False
    constrain_cores: bool = False
    constrain_ram_space: bool = False
    constrain_swap_space: bool = False
    allowed_ram_space: float = 100
    allowed_swap_space: float = 0
    max_ram_percent: float = 100
    max_swap_percent: float = 100
    min_ram_space: int = 30
    memory_swappiness: int | None = None


class OciConf(Record, frozen=True):
    """The keys of oci.conf that have an effect. The commands and paths are patterns, in which %j is the job's id."""

    run: str = ""
    create: str = ""
    start: str = ""
    kill: str = ""
    delete: str = ""
    container_path: str = ""
    mount_spool_dir: str = ""
    create_env_file: str = "disabled"  # or null, newline; true and false are older names
    env_exclude: str = ""  # a regular expression
    runtime_env_exclude: str = ""
    disabled_hooks: tuple[str, ...] = ()
    ignore_config_json: bool = False


class TopologyUnit(Record, frozen=True):
    """A switch, block or ring, with all the nodes beneath it."""

    kind: str  # switch, block or ring
    name: str
    nodes: tuple[str, ...] = ()
    children: tuple[str, ...] = ()
    link_speed: int = 0  # of a switch; it is only shown


class TopologyConf(Record, frozen=True):
    """One topology of topology.yaml, or else the one of topology.conf."""

    name: str = "default"
    kind: str = "flat"  # or tree, block, ring, torus3d
    units: tuple[TopologyUnit, ...] = ()
    block_sizes: tuple[int, ...] = ()
    cluster_default: bool = True
    alpha_step_rank: bool = True  # a flat topology ranks dynamic nodes by name, and not in the order of their creation


class Config(Record, frozen=True):
    """All the conf files of a cluster."""

    path: str = ""
    settings: Settings = Settings()
    nodes: tuple[NodeConf, ...] = ()
    partitions: tuple[PartitionConf, ...] = ()
    cgroup: CgroupConf = CgroupConf()
    topologies: tuple[TopologyConf, ...] = (TopologyConf(),)
    shown: tuple[tuple[str, str], ...] = ()  # every key of slurm.conf, as `scontrol show config` prints it
    cgroup_shown: tuple[tuple[str, str], ...] = ()
    gres_types: tuple[str, ...] = ()  # not among the settings, which go to every srun: there may be thousands
    node_types: tuple[NodeType, ...] = ()
    node_sets: tuple[NodeSetConf, ...] = ()  # with one for each type
    power_actions: tuple[PowerAction, ...] = ()
    accepted_losses: tuple[str, ...] = ()  # AcceptLoss
    oci: OciConf | None = None  # None without an oci.conf
