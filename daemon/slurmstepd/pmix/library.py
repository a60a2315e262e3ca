"""libpmix's server interface, through ctypes. The names and layouts are those of the PMIx standard.

Arrays of pmix_info_t are built by the library's own functions, so no layout that differs between versions is needed.
"""

import ctypes
import os
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple

from batchyard.client.transport.pmix_messages import LIBPMIX, PMIX_SUCCESS

PMIX_ERR_NOT_SUPPORTED = -47
PMIX_OPERATION_SUCCEEDED = -157  # it is done already, so no callback follows
RANK_WILDCARD = 2**32 - 2
_MAX_NAMESPACE = 255
_MODULE_SLOTS = 64  # more than any version reads; an empty one means "not supported"


class PmixDataType(IntEnum):
    """pmix_data_type_t."""

    BOOL = 1
    STRING = 3
    UINT16 = 13
    UINT32 = 14
    DATA_ARRAY = 39
    PROC_RANK = 40
    REGEX = 49


_SCALARS: dict[PmixDataType, Any] = {
    PmixDataType.BOOL: ctypes.c_bool,
    PmixDataType.UINT16: ctypes.c_uint16,
    PmixDataType.UINT32: ctypes.c_uint32,
    PmixDataType.PROC_RANK: ctypes.c_uint32,
}


class PmixInfo(NamedTuple):
    """pmix_info_t. The value of a DATA_ARRAY is a list of these, and that of a REGEX is the library's pointer."""

    key: str
    type: PmixDataType
    value: Any


class PmixProc(ctypes.Structure):
    _fields_ = (("nspace", ctypes.c_char * (_MAX_NAMESPACE + 1)), ("rank", ctypes.c_uint32))


class _DataArray(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("size", c_size_t), ("array", c_void_p))


# The callbacks. Each ends with the pointer that came with it.
OpCallback = CFUNCTYPE(None, c_int, c_void_p)
ReleaseCallback = CFUNCTYPE(None, c_void_p)
ModexCallback = CFUNCTYPE(None, c_int, c_char_p, c_size_t, c_void_p, ReleaseCallback, c_void_p)
ModexResponse = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)

# The functions through which the library calls its host.
ClientUpcall = CFUNCTYPE(c_int, POINTER(PmixProc), c_void_p, OpCallback, c_void_p)
AbortUpcall = CFUNCTYPE(c_int, POINTER(PmixProc), c_void_p, c_int, c_char_p, c_void_p, c_size_t, OpCallback, c_void_p)
FenceUpcall = CFUNCTYPE(
    c_int, POINTER(PmixProc), c_size_t, c_void_p, c_size_t, c_void_p, c_size_t, ModexCallback, c_void_p
)
ModexUpcall = CFUNCTYPE(c_int, POINTER(PmixProc), c_void_p, c_size_t, ModexCallback, c_void_p)


class PmixServerModule(ctypes.Structure):
    """pmix_server_module_t."""

    _fields_ = (
        ("client_connected", ClientUpcall),
        ("client_finalized", ClientUpcall),
        ("abort", AbortUpcall),
        ("fence_nb", FenceUpcall),
        ("direct_modex", ModexUpcall),
        ("unsupported", c_void_p * _MODULE_SLOTS),
    )


class PmixLibrary:
    """Each method raises OSError. The process ends with its step, so what the library allocates is never freed."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace.encode()
        self._pmix = ctypes.CDLL(LIBPMIX, ctypes.RTLD_GLOBAL)  # its plugins need its symbols
        if not hasattr(self._pmix, "PMIx_Info_list_start"):
            raise OSError(f"{LIBPMIX} is too old: version 4.2 or later is needed")
        self._pmix.PMIx_Info_list_start.restype = c_void_p
        self._pmix.PMIx_Error_string.restype = c_char_p

    def init_server(self, module: PmixServerModule, infos: Iterable[PmixInfo]) -> None:
        """`module` must live as long as the process."""
        array = self._data_array(infos)
        self._call("PMIx_server_init", byref(module), c_void_p(array.array), c_size_t(array.size))

    def node_map(self, nodes: str) -> c_void_p:
        regex = c_void_p()
        self._call("PMIx_generate_regex", nodes.encode(), byref(regex))
        return regex

    def proc_map(self, ranks: str) -> c_void_p:
        regex = c_void_p()
        self._call("PMIx_generate_ppn", ranks.encode(), byref(regex))
        return regex

    def register_namespace(self, local_size: int, infos: Iterable[PmixInfo]) -> None:
        array = self._data_array(infos)
        arguments = self._namespace, local_size, c_void_p(array.array), c_size_t(array.size)
        self._call("PMIx_server_register_nspace", *arguments, None, None)  # without a callback it blocks

    def register_client(self, rank: int) -> dict[str, str]:
        """Returns the variables that lead the rank to this server."""
        proc = PmixProc(self._namespace, rank)
        self._call("PMIx_server_register_client", byref(proc), os.getuid(), os.getgid(), None, None, None)
        environ = POINTER(c_char_p)()
        self._call("PMIx_server_setup_fork", byref(proc), byref(environ))
        variables: dict[str, str] = {}
        index = 0
        while entry := environ[index]:
            name, _, value = entry.decode().partition("=")
            variables[name] = value
            index += 1
        return variables

    def request_modex(self, rank: int, on_response: Any, number: int) -> None:
        """`on_response` is a ModexResponse. It gets `number` as its pointer, once the rank has published its data."""
        self._call("PMIx_server_dmodex_request", byref(PmixProc(self._namespace, rank)), on_response, c_void_p(number))

    def _data_array(self, infos: Iterable[PmixInfo]) -> _DataArray:
        info_list = c_void_p(self._pmix.PMIx_Info_list_start())
        for info in infos:
            self._call("PMIx_Info_list_add", info_list, info.key.encode(), self._pointer_to(info), int(info.type))
        array = _DataArray()
        self._call("PMIx_Info_list_convert", info_list, byref(array))
        self._pmix.PMIx_Info_list_release(info_list)
        return array

    def _pointer_to(self, info: PmixInfo) -> object:
        match info.type:
            case PmixDataType.STRING:
                return c_char_p(info.value.encode())
            case PmixDataType.REGEX:
                return info.value
            case PmixDataType.DATA_ARRAY:
                return byref(self._data_array(info.value))
            case _:
                return byref(_SCALARS[info.type](info.value))

    def _call(self, function: str, *arguments: object) -> None:
        status = self._pmix[function](*arguments)
        if status not in (PMIX_SUCCESS, PMIX_OPERATION_SUCCEEDED):
            raise OSError(f"{function}: {self._pmix.PMIx_Error_string(status).decode()}")
