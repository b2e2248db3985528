"""The provider's options as a typed object, and the statistics of the sessions that it sets up."""

import dataclasses
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from . import _binding
from .provider import Device, choose_device

_OFFLOAD = "session.moe.offload."
_SESSION_ID = "ep.spillway.session_id"
_CHOICES = {
    "mode": ("auto", "required", "disabled"),
    "placement": ("adaptive", "static"),
    "cpu_execution": ("auto", "enabled", "disabled"),
}
_MOST_THREADS = 1024
_NUMBER = r"\d+\.?\d*|\.\d+"
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


@dataclass(frozen=True)
class OptionInfo:
    """A row of the library's option table."""

    key: str
    values: str
    default: str
    description: str


def option_table() -> list[OptionInfo]:
    """Every option that the provider reads."""
    return [
        OptionInfo(*(text.decode() for text in (row.key, row.values, row.default_value, row.description)))
        for row in _binding.options()
    ]


@dataclass(frozen=True)
class Statistics:
    """A session's expert traffic since its creation. docs/options.md defines the counters."""

    hits: int
    misses: int
    promotions: int
    uploaded_bytes: int
    routed_bytes: int
    distinct_bytes: int
    expert_bytes: int
    resident_bytes: int
    read_bytes: int = 0
    read_microseconds: int = 0

    @property
    def hit_rate(self) -> float | None:
        """The share of decode routes whose expert was resident, or None before any decode."""
        routes = self.hits + self.misses
        return self.hits / routes if routes else None


@dataclass(frozen=True)
class Attachment:
    """What `OffloadOptions.apply` set up."""

    device: Device
    session_id: str

    def statistics(self) -> Statistics:
        """The sum over the sessions made from the session options. Raises unless one of them is alive."""
        counters = _binding.statistics(self.session_id)
        return Statistics(*(getattr(counters, each.name) for each in dataclasses.fields(Statistics)))


@dataclass(frozen=True, kw_only=True)
class OffloadOptions:
    """How experts are split between the GPU and the host.

    `device_expert_bytes` takes bytes, a size such as "6GiB" or "6 GB", or a share of the experts such as
    "25%". `extra` holds any other session entry, and wins over the fields.
    """

    mode: str = "auto"
    placement: str = "adaptive"
    device_expert_bytes: int | str | None = None
    cpu_execution: str = "auto"
    cpu_threads: int = 0
    extra: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.entries()

    def apply(
        self,
        session_options: Any,
        device: str | Device = "auto",
        provider_options: Mapping[str, str] | None = None,
    ) -> Attachment:
        """Adds the provider and these options to an `onnxruntime.SessionOptions`.

        `device` is "gpu", "cpu", "auto" (a GPU if there is one) or one of `devices()`.
        """
        chosen = choose_device(device)
        entries = {_SESSION_ID: uuid.uuid4().hex} | self.entries()
        for key, value in entries.items():
            session_options.add_session_config_entry(key, value)
        session_options.add_provider_for_devices([chosen.ep_device], dict(provider_options or {}))
        return Attachment(chosen, entries[_SESSION_ID])

    def entries(self) -> dict[str, str]:
        """The options as session entries, for libraries that create the session themselves."""
        entries = _budget_entries(self.device_expert_bytes)
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not isinstance(value, str) or value.lower() not in choices:
                raise ValueError(f"{name} is {value!r}; it takes {', '.join(choices)}")
            entries[_OFFLOAD + name] = value.lower()
        if type(self.cpu_threads) is not int or not 0 <= self.cpu_threads <= _MOST_THREADS:
            raise ValueError(f"cpu_threads is {self.cpu_threads!r}; it takes 0 to {_MOST_THREADS}")
        entries[_OFFLOAD + "cpu_threads"] = str(self.cpu_threads)
        if not isinstance(self.extra, Mapping) or not all(
            isinstance(text, str) for entry in self.extra.items() for text in entry
        ):
            raise ValueError(f"extra is {self.extra!r}; it takes a mapping of strings to strings")
        return entries | {key: _in_bytes(key, value) for key, value in self.extra.items()}


def _parse_size(text: str) -> int | None:
    """Bytes, from text such as "6GiB" or "6 GB". "6G" is the former, as it is for `du` and Docker."""
    if match := re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text.strip().lower()):
        number, unit = Fraction(match[1]), match[2]
        # A fraction of a byte is more likely a share or a size whose unit was forgotten.
        whole = _UNITS.get(unit) != 1 or number.denominator == 1
        if unit in _UNITS and whole and (size := int(number * _UNITS[unit])) < 2**63:
            return size
    return None


def _in_bytes(key: str, value: str) -> str:
    """The library reads plain numbers. What is no size is left for it to judge."""
    size = _parse_size(value) if key.endswith(("_bytes", "mem_limit")) else None
    return value if size is None else str(size)


def _budget_entries(budget: int | str | None) -> dict[str, str]:
    text = str(budget).strip().lower()
    if budget is None or text == "auto":
        return {}
    if (match := re.fullmatch(rf"({_NUMBER})\s*%", text)) and Fraction(match[1]) <= 100:
        return {"ep.spillway.device_expert_share": repr(float(Fraction(match[1]) / 100))}
    if (size := _parse_size(text)) is not None:
        return {_OFFLOAD + "device_expert_bytes": str(size)}
    raise ValueError(
        f"device_expert_bytes is {budget!r}; it takes bytes, a size such as '6GiB' or '6 GB', "
        "or a share of the experts up to '100%'"
    )
