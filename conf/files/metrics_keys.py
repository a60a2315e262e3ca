"""The keys of slurm.conf for the metrics endpoints."""

from batchyard.conf.files.keys import Key

METRICS_KEYS = [Key("MetricsAuthUsers"), Key("MetricsParameters"), Key("MetricsType")]
