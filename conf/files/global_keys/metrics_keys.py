"""The keys of slurm.conf for the metrics endpoints."""

from batchyard.conf.files.keys import Key, Values
from batchyard.conf.files.problems import Report
from batchyard.conf.files.support import harmless
from batchyard.conf.files.values import NULL, Kind, choice, choices, split
from batchyard.conf.records import Settings

_TYPE = choice("metrics/openmetrics", synonyms={"none": "", "metrics/none": ""})._replace(show=lambda n: n or NULL)

_CLOSED = harmless("it closes the endpoints to all, since there is no JWT")

METRICS_KEYS = [
    Key("MetricsAuthUsers", Kind(split), "", "metrics_users", support=_CLOSED),
    Key("MetricsParameters", choices("ignore_private_data")._replace(show=",".join), "", "metrics_parameters"),
    Key("MetricsType", _TYPE, "", "metrics_type"),
]


def metrics_refusal(settings: Settings) -> str:
    """Why nobody may read the endpoints, if so. Over HTTP only a JWT could say who is asking."""
    if settings.metrics_users:
        return "MetricsAuthUsers needs JWT, which is not supported"
    if "ignore_private_data" in settings.metrics_parameters:
        return ""
    closers = {
        "PrivateData": any(each != "none" for each in settings.private_data),
        "SlurmctldParameters=owner_only": "owner_only" in settings.controller_parameters,
    }
    cure = "MetricsParameters=ignore_private_data opens them to all"
    return next((f"{key} needs JWT, which is not supported; {cure}" for key, on in closers.items() if on), "")


def check_metrics(settings: Settings, values: Values, report: Report) -> None:
    """Only warnings, since the cluster itself runs well."""
    if not settings.metrics_type:
        return
    if not settings.controller_port:
        why = "they need a TCP port, and SlurmctldPort is 0"
    elif "disable_http" in settings.communication_parameters:
        why = "CommunicationParameters has disable_http"
    else:
        why = metrics_refusal(settings)
    if why:
        report.warn(values["MetricsType"].place, f"no metrics are served: {why}")
