"""Reads and changes the options of a job or step by name, whether its spec or the request within it holds them."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec

REQUEST_FIELDS = frozenset(ResourceRequest.__struct_fields__)

Spec = TypeVar("Spec", JobSpec, StepSpec)


def spec_field(spec: JobSpec | StepSpec, name: str) -> Any:
    """The request's field of that name, or else the spec's own."""
    return getattr(spec.request if name in REQUEST_FIELDS else spec, name)


def with_spec_fields(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """A copy of the spec with these values. A name that the request has goes to the request."""
    of_request = {name: value for name, value in values.items() if name in REQUEST_FIELDS}
    of_spec = {name: value for name, value in values.items() if name not in REQUEST_FIELDS}
    return replace(spec, request=replace(spec.request, **of_request), **of_spec)
