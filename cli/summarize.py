"""The program that writes a job's summary, and sends it through Apprise. A daemon runs it as the job's user.

It reads a SummaryRequest from its standard input, where no other user can see the URLs, and prints the summary. With
the argument `check` it reads NotifyTargets, and only says whether Apprise understands them. A failure is one line on
stderr. That line goes into the job's history, which others may read, so it names a URL only by its scheme.
"""

import os
import sys
from typing import TYPE_CHECKING

import msgspec

from batchyard.client.insight.report import format_report
from batchyard.client.insight.why import explain
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.summary import NotifyTargets, SummaryRequest

if TYPE_CHECKING:
    from apprise import Apprise


def _summary_of(request: SummaryRequest) -> str:
    try:
        return "\n".join(format_report(explain(RpcClient(), request.job)))
    except Refused:  # the controller is away, and the news matters more than its details
        return printable(request.title)


def _load_services(urls: tuple[str, ...]) -> list["Apprise"]:
    """One for each URL, so that each can fail by itself."""
    try:
        from apprise import Apprise, AppriseAsset
    except ImportError:
        sys.exit(f"Apprise is not installed on {os.uname().nodename}: install batchyard with its extra `notify`")
    services = []
    for url in urls:
        service = Apprise(asset=AppriseAsset(app_id="batchyard", app_desc="batchyard"))
        if not service.add(url):
            sys.exit(f"Apprise does not understand {_describe(url)}")
        services.append(service)
    return services


def _describe(url: str) -> str:
    scheme, separator, _ = url.partition("://")
    return f"the {scheme}:// URL" if separator and scheme.isalnum() else "the URL, which must be like ntfy://topic"


def _send(targets: NotifyTargets, request: SummaryRequest, summary: str) -> None:
    os.environ.update(targets.variables)
    title = printable(request.title)
    kind = "failure" if request.is_bad_news else "success"
    failed = []
    for url, service in zip(targets.urls, _load_services(targets.urls), strict=True):
        if not service.notify(title=title, body=summary, notify_type=kind, body_format="text"):
            failed.append(_describe(url))
    if failed:
        sys.exit(f"{' and '.join(failed)} could not be reached, or refused the message")


def main(arguments: list[str]) -> None:
    data = sys.stdin.buffer.read()
    if arguments == ["check"]:
        _load_services(msgspec.json.decode(data, type=NotifyTargets).urls)
        return
    request = msgspec.json.decode(data, type=SummaryRequest)
    summary = _summary_of(request)
    if request.targets:
        _send(request.targets, request, summary)
    sys.stdout.buffer.write(summary.encode(errors="replace"))


if __name__ == "__main__":
    main(sys.argv[1:])
