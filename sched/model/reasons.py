"""Why a job waits, and why it ended: what squeue and scontrol show as its Reason.

`Job.reason` holds the text, which is what is stored and sent. A record that was read back therefore has a plain string
there, so compare it with `==` and not with `is`.
"""

from enum import StrEnum

NO_REASON = "None"


class PendingReason(StrEnum):
    """Why a job has not started.

    The reasons for the limits of associations and QOSs, such as AssocGrpCpuLimit, are not listed. Those are composed
    from the limit and the TRES, in policy/limits/.
    """

    # The job is not eligible.
    HELD_BY_USER = "JobHeldUser"
    HELD_BY_ADMIN = "JobHeldAdmin"
    HELD_AFTER_PROLOG_FAILURE = "launch_failed_requeued_held"
    HELD_AFTER_REQUEUE = "job_requeued_in_held_state"
    RESERVATION_DELETED = "ReservationDeleted"  # it was held when its reservation ended
    DEPENDENCY = "Dependency"
    DEPENDENCY_NEVER_SATISFIED = "DependencyNeverSatisfied"
    BEGIN_TIME = "BeginTime"
    SCHED_DEFER = "SchedDefer"
    WAITING_FOR_COMPONENT = "WaitingForComponent"  # another component of its heterogeneous job may not queue

    # No partition of the job lets it queue.
    PARTITION_DOWN = "PartitionDown"
    PARTITION_INACTIVE = "PartitionInactive"
    PARTITION_CONFIG = "PartitionConfig"
    PARTITION_NODE_LIMIT = "PartitionNodeLimit"
    PARTITION_TIME_LIMIT = "PartitionTimeLimit"
    MAX_MEM_PER_LIMIT = "MaxMemPerLimit"
    ACCOUNT_NOT_ALLOWED = "AccountNotAllowed"
    INVALID_ACCOUNT = "InvalidAccount"
    INVALID_QOS = "InvalidQOS"
    QOS_NOT_ALLOWED = "QOSNotAllowed"
    INVALID_LICENSES = "License request is no longer valid"
    BAD_CONSTRAINTS = "BadConstraints"
    NO_MATCHING_NODES = "NoMatchingNodes"  # for its --select

    # A limit or a reservation keeps the job back.
    ARRAY_TASK_LIMIT = "JobArrayTaskLimit"
    QOS_USAGE_THRESHOLD = "QOSUsageThreshold"
    RESERVATION = "Reservation"  # its own has not begun
    RESERVATION_INVALID = "ReservationInvalid"
    RESERVED_FOR_MAINTENANCE = "ReqNodeNotAvail, Reserved for maintenance"
    RESERVED_FOR_OTHERS = "ReqNodeNotAvail, May be reserved for other job"

    # The nodes that the job needs are not in service.
    UNAVAILABLE_NODES = "ReqNodeNotAvail, UnavailableNodes:"  # the details are a host list
    WITHDRAWN_GRES = "ReqNodeNotAvail, WithdrawnGres:"  # the details are a host list
    NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"
    WAITING_FOR_NODES = "WaitingForNodes"  # they have yet to be launched
    TIME_LIMIT_OUTLASTS_NODES = "TimeLimitOutlastsNodes"
    MAX_POWERED_UP_NODES = "MaxPoweredUpNodes"
    FEATURES_NOT_ACTIVE = "FeaturesNotActive"

    # The job competes for what is free.
    LICENSES = "Licenses"
    RESOURCES = "Resources"
    NO_SUITABLE_BLOCK = "No suitable topology unit found"  # enough nodes have room, but not in blocks that it may take
    PRIORITY = "Priority"

    # The job has its nodes.
    PROLOG = "Prolog"

    def with_details(self, details: str) -> str:
        """The text for a reason that ends in a colon, and so takes details."""
        assert self.endswith(":"), f"{self.name} takes no details"
        return self + details

    @staticmethod
    def parse(text: str) -> "PendingReason | None":
        """The reason that a text gives, without its details. The text of a limit or of an EndReason gives None."""
        before_details, colon, _ = text.partition(":")
        return _PENDING_REASONS.get(before_details + colon)


_PENDING_REASONS = {reason.value: reason for reason in PendingReason}


class EndReason(StrEnum):
    """Why a run of a job ended, where its state does not say it all."""

    TIME_LIMIT = "TimeLimit"
    DEADLINE = "DeadLine"
    NON_ZERO_EXIT_CODE = "NonZeroExitCode"
    RAISED_SIGNAL = "RaisedSignal"
    OUT_OF_MEMORY = "OutOfMemory"
    LAUNCH_FAILURE = "JobLaunchFailure"
    NODE_DOWN = "NodeDown"
    PREEMPTED = "Preempted"
