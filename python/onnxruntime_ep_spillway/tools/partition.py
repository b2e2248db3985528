"""Which nodes of an ONNX model a GPU session would run, by the plugin's own partitioner."""

import dataclasses
import tempfile
from pathlib import Path

from ..errors import SpillwayError
from ..options import OffloadOptions
from ..provider import _runtime


def plan_onnx(path: Path, offload: OffloadOptions, free_bytes: int) -> str:
    """For a GPU with this much free. The entries of `offload` may set a lower limit."""
    onnxruntime = _runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # the plan says it all
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "plan.txt")
        if offload.entries().get("ep.spillway.partition_bytes", "auto").lower() == "auto":
            entries = {**offload.extra, "ep.spillway.partition_bytes": str(free_bytes)}
            offload = dataclasses.replace(offload, extra=entries)
        options.add_session_config_entry("ep.spillway.plan_file", str(report))
        offload.apply(options, "cpu")
        try:
            onnxruntime.InferenceSession(str(path), options, enable_fallback=0)
        except Exception as error:  # the runtime's exceptions share no other base
            if "ep.spillway.plan_file is set" in str(error):
                rows = report.read_text(errors="replace").rstrip()
                return f"{path.name}, on a GPU with {free_bytes / 2**20:,.0f} MiB free\n\n{rows}"
            raise SpillwayError(f"{path}: {error}") from error
    raise SpillwayError(f"{path} has no nodes to place")
