"""The answer to an option whose value is `help`, such as --hint=help."""

from batchyard.client.options import Option
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model import calls
from batchyard.sched.model.replies import ConfigReply


def describe_values(option: Option) -> list[str]:
    if option.name != "gres":
        return [f"Valid {option.name} options are:", option.help]
    shown = dict(RpcClient().call(calls.ReadConfig(), ConfigReply).shown)
    names = [name for name in shown["GresTypes"].split(",") if name not in ("", "(null)")]
    return ["Valid gres options are:", *(f"{name}[[:type]:count]" for name in names)]
