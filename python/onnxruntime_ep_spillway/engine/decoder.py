"""Runs a decoder graph: the session, its KV cache, chunked prefill and the captured decode step."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnxruntime.capi._pybind_state import get_all_operator_schema

from .._binding import memory
from ..errors import SpillwayError
from ..families.header import Header
from ..graph.decoder import Graph, build_graph
from ..graph.exports import Export
from ..graph.nodes import Target
from ..options import Attachment, OffloadOptions
from ..provider import Device
from ..sources.checks import blaming, require
from .pacing import MOST_ROWS
from .placement import KEY, PREFILL_CHUNK, gpu_options
from .sampling import Sampler
from .states import States, allocate

_DTYPES = {"gpu": {"bf16": ml_dtypes.bfloat16, "fp16": np.float16}, "cpu": {"fp32": np.float32}}
_CORE_VERSION = tuple(int(part) for part in ort.__version__.split(".")[:2])
_DELTA_NET_OPERATORS = ("CausalConvWithState", "GatedDeltaNet", "GatedRMSNorm", "GatedAdd")


@functools.cache
def _schemas() -> dict[str, Any]:
    """The core's com.microsoft operators."""
    return {schema.name: schema for schema in get_all_operator_schema() if schema.domain == "com.microsoft"}


def _require_delta_net() -> None:
    lacking = ", ".join(name for name in _DELTA_NET_OPERATORS if name not in _schemas())
    require(
        not lacking and _CORE_VERSION >= (1, 32),
        f"Gated DeltaNet layers need ONNX Runtime 1.32 or later, but this is {ort.__version__}"
        + (lacking and f", which lacks {lacking}"),
    )


def choose_target(kind: str, dtype: str = "auto") -> Target:
    choices = _DTYPES[kind]
    name = next(iter(choices)) if dtype.lower() == "auto" else dtype.lower()
    require(name in choices, f"dtype is '{dtype}', but the {kind.upper()} runs {' or '.join(choices)}")
    if kind == "cpu":
        return Target(np.dtype(choices[name]))
    schemas = _schemas()
    return Target(
        np.dtype(choices[name]),
        fused_qk_norm="qk_norm_epsilon" in schemas["GroupQueryAttention"].attributes,
        fused_swiglu="SwiGLU" in schemas,
        fused_gate_projection=name == "bf16"
        and "GatedAdd" in schemas
        and len(schemas["GatedAdd"].inputs) > 3,
        fused_linear=True,
        shortlist=True,
    )


@contextmanager
def _runtime_errors(doing: str) -> Iterator[None]:
    """ONNX Runtime's exceptions share no base class but Exception."""
    try:
        yield
    except SpillwayError:
        raise
    except Exception as error:
        cause = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
        raise SpillwayError(f"{doing} failed: {cause or 'out of memory'}") from error


def _core_limit(device: Device) -> int:
    """How many cores the process may use; 0 for all."""
    return int(device.ep_device.ep_metadata.get("core_limit", 0))


def open_session(
    model: bytes, folder: Path, device: Device, offload: OffloadOptions, capture: bool = True
) -> tuple[ort.InferenceSession, Attachment]:
    options, on_gpu = ort.SessionOptions(), device.kind == "gpu"
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    folder_key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder_key, os.fsencode(folder))  # its name need not be UTF-8
    if on_gpu:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.enable_mem_pattern = False  # it would add a block for every prompt length
    captures = capture and on_gpu and _CORE_VERSION >= (1, 26)
    options.intra_op_num_threads = 1 if on_gpu else offload.cpu_threads or _core_limit(device)
    if not on_gpu:  # the plugin would warn that it has no use for them
        offload = replace(offload, cpu_threads=0)
    attachment = offload.apply(options, device, {"enable_cuda_graph": "1"} if captures else {})
    if not on_gpu:  # named, so that the runtime does not warn of the nodes that it runs itself
        builtin = [each for each in ort.get_ep_devices() if each.ep_name == "CPUExecutionProvider"]
        options.add_provider_for_devices(builtin[:1], {})
    return ort.InferenceSession(model, options, enable_fallback=0), attachment


class _Step:
    """The inputs and outputs of a run of one size, at fixed addresses, and their copies on the host."""

    def __init__(
        self, decoder: "Decoder", length: int, rows: int, graph_id: int, new_turn: bool = False
    ) -> None:
        self._session = decoder.session
        inputs: dict[str, NDArray[Any]] = {
            "rows": np.arange(length - rows, length, dtype=np.int64),  # the only one that never changes
            "tokens": np.zeros((1, length), np.int64),
            "last_position": np.zeros(1, np.int32),
        }
        if decoder.positions is not None:
            inputs["positions"] = np.zeros((*decoder.positions, length), np.int64)
        self._inputs = inputs
        # Each run overwrites these.
        self.outputs: dict[str, NDArray[Any]] = {
            "logits": np.empty((1, rows, decoder.vocabulary), np.float32)
        }
        if decoder.shortlist:
            self.outputs["best_logits"] = np.empty((1, rows, decoder.shortlist), np.float32)
            self.outputs["best_tokens"] = np.empty((1, rows, decoder.shortlist), np.int64)
        if c := decoder.routed:
            self.outputs["routers"] = np.empty((c.layers, length, c.experts), np.float32)
        arrays = [*inputs.values(), *self.outputs.values()]
        self._host = self._bound = [ort.OrtValue.ortvalue_from_numpy(array) for array in arrays]
        if decoder.device.kind == "gpu":
            self._bound = [allocate(decoder.device, array.shape, array.dtype) for array in arrays]
        self._copy(self._host[:1], self._bound[:1])

        self._binding = self._session.io_binding()
        for name, value in zip(inputs, self._bound, strict=False):
            self._binding.bind_ortvalue_input(name, value)
        for name, value in zip(self.outputs, self._bound[len(inputs) :], strict=True):
            self._binding.bind_ortvalue_output(name, value)
        for (past, present), value in (decoder.caches | decoder.states.values).items():
            self._binding.bind_ortvalue_input(past, value)
            self._binding.bind_ortvalue_output(present, value)
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))
        if new_turn:
            self._options.add_run_config_entry("ep.cuda.qmoe_prefill_new_turn", "1")
        self._options.log_severity_level = 4  # a failure is raised, and need not be logged too

    def _copy(self, sources: list[ort.OrtValue], targets: list[ort.OrtValue]) -> None:
        if self._bound is not self._host:
            ort.copy_tensors(sources, targets)

    def run(self, tokens: Sequence[int], position: int, wanted: Sequence[str]) -> None:
        """Only the `wanted` outputs come to the host."""
        self._inputs["tokens"][0] = tokens
        self._inputs["last_position"][0] = position + len(tokens) - 1
        if "positions" in self._inputs:
            self._inputs["positions"][:] = np.arange(position, position + len(tokens))
        count = len(self._inputs)
        self._copy(self._host[1:count], self._bound[1:count])
        self._session.run_with_iobinding(self._binding, self._options)
        places = [count + index for index, name in enumerate(self.outputs) if name in wanted]
        self._copy([self._bound[place] for place in places], [self._host[place] for place in places])


def _prepare_file(
    header: Header, device: Device, offload: OffloadOptions, dtype: str, routers: bool
) -> tuple[Graph, OffloadOptions]:
    if header.config.delta_net:
        _require_delta_net()
    target = choose_target(device.kind, dtype)
    graph = build_graph(header.config, header.tensors, target, header.context, routers)
    if device.kind == "gpu":
        offload = gpu_options(header, offload, memory(device.index).free_bytes)
    return graph, offload


def _prepare_export(
    export: Export, device: Device, offload: OffloadOptions, dtype: str
) -> tuple[Graph, OffloadOptions]:
    require(dtype.lower() in ("auto", export.dtype), f"dtype is '{dtype}', but the export is {export.dtype}")
    choices = _DTYPES["gpu"] if device.kind == "gpu" else ("fp32", "fp16")
    require(
        export.dtype in choices,
        f"the export is {export.dtype}, but the {device.kind.upper()} runs {' or '.join(choices)}; "
        "export it for this device, or choose another",
    )
    return export.graph, offload


class Decoder:
    """With `routers`, it can also tell which experts the tokens of a GGUF model choose.

    If `speculative`, every run of up to `most_rows` tokens is a captured step, and guesses can be taken back.
    """

    def __init__(
        self,
        header: Header | Export,
        device: Device,
        offload: OffloadOptions,
        dtype: str,
        routers: bool = False,
        speculative: bool = False,
    ) -> None:
        self._path, self.context, self.device = header.path, header.context, device
        self.routed = header.config if routers and isinstance(header, Header) else None
        with blaming(header.path):
            if isinstance(header, Header):
                graph, offload = _prepare_file(header, device, offload, dtype, routers)
            else:
                graph, offload = _prepare_export(header, device, offload, dtype)
            self.vocabulary, self.positions, self.shortlist = (
                graph.vocabulary,
                graph.positions,
                graph.shortlist,
            )
            # Before the session, whose expert cache takes the memory that is then free.
            with _runtime_errors(f"allocating the KV cache for a context of {self.context}"):
                self.caches = {names: allocate(device, *layout) for names, layout in graph.caches.items()}
                self.states = States(device, graph.states, speculative)
            with _runtime_errors("loading"):
                self.session, self.attachment = open_session(graph.model, graph.folder, device, offload)
                longest = int(offload.extra.get(KEY + "async_max_tokens") or MOST_ROWS)
                self.most_rows = max(min(longest, MOST_ROWS, self.context), 1) if speculative else 1
                self._steps = {n: _Step(self, n, n, graph_id=n) for n in range(1, self.most_rows + 1)}
        self._cached: list[int] = []  # the tokens whose keys and values are in the cache
        if speculative and device.kind == "gpu":  # a capture during a reply would pass for the cost of a step
            with self.warming_up():
                for length in self._steps:
                    self.logits([0] * length, length)
            self.forget()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Its runs feed neither the statistics nor the expert cache. A replay sees no run entry."""

        def mark(value: str) -> None:
            if self.device.kind == "gpu":
                self.session.set_ep_dynamic_options({"ep.cuda.qmoe_in_warmup": value})

        mark("1")
        try:
            yield
        finally:
            mark("0")

    def forget(self) -> None:
        """The next call reuses nothing."""
        self._cached.clear()

    def reusable(self, tokens: list[int], rows: int = 1) -> int:
        """How many of the first tokens `logits` need not run again."""
        limit = min(len(self._cached), len(tokens) - rows)
        if tokens[:limit] != self._cached[:limit]:
            limit = next(index for index in range(limit) if tokens[index] != self._cached[index])
        return self.states.reachable(limit)

    def logits(
        self, tokens: list[int], rows: int = 1, new_turn: bool = False, keep: int = 0
    ) -> NDArray[np.float32]:
        """[rows, vocabulary]: what follows each of the last `rows` tokens of the sequence.

        `new_turn` marks a prompt, after which the expert cache counts earlier use for less.
        `keep` says how many of the first tokens a later call is likely to share, if it does not share all.
        """
        return self._last_rows(tokens, rows, ["logits"], new_turn, keep)[0]

    def sample(
        self, tokens: list[int], sampler: Sampler, new_turn: bool = False, keep: int = 0, guessed: int = 0
    ) -> int:
        """The token that follows."""
        return next(self.samples(tokens, 1, sampler, new_turn, keep, guessed))

    def samples(
        self,
        tokens: list[int],
        rows: int,
        sampler: Sampler,
        new_turn: bool = False,
        keep: int = 0,
        guessed: int = 0,
    ) -> Iterator[int]:
        """A token after each of the last `rows`, drawn when it is asked for.

        A later call may lack the last `guessed` tokens. The other arguments are those of `logits`.
        """
        outputs = ["best_logits", "best_tokens"] if 0 < sampler.reach <= self.shortlist else ["logits"]
        logits, *ids = self._last_rows(tokens, rows, outputs, new_turn, keep, guessed)
        for row in range(rows):
            yield sampler(logits[row], len(tokens) - rows + row + 1, ids[0][row] if ids else None)

    def routes(self, tokens: list[int]) -> NDArray[np.uint16]:
        """[tokens, layers, top_k]: the ids of the chosen experts, best first. Ties go to the lower id."""
        assert self.routed
        self.forget()
        chosen = [
            np.argsort(-step.outputs["routers"], kind="stable")[..., : self.routed.experts_used].astype(
                np.uint16
            )
            for step, _ in self._run(tokens, 1, ["logits", "routers"], True)
        ]
        return np.concatenate(chosen, axis=1).swapaxes(0, 1)

    def _last_rows(
        self, tokens: list[int], rows: int, outputs: list[str], new_turn: bool, keep: int, guessed: int = 0
    ) -> list[NDArray[Any]]:
        chunks = [
            [step.outputs[name][0, -wanted:].copy() for name in outputs]
            for step, wanted in self._run(tokens, rows, outputs, new_turn, keep, guessed)
            if wanted > 0
        ]
        return (
            chunks[0] if len(chunks) == 1 else [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        )

    def _run(
        self,
        tokens: list[int],
        rows: int,
        outputs: list[str],
        new_turn: bool,
        keep: int = 0,
        guessed: int = 0,
    ) -> Iterator[tuple[_Step, int]]:
        """Yields each chunk's step once it has run, and how many of its tokens are among the last `rows`.

        The first of `outputs` holds logits.
        """
        require(1 <= rows <= len(tokens), f"cannot give {rows} rows of logits for {len(tokens)} tokens")
        require(len(tokens) <= self.context, f"{len(tokens)} tokens do not fit the context of {self.context}")
        del self._cached[self.reusable(tokens, rows) :]
        new_turn &= self.device.kind == "gpu"
        keep = keep if self.states.values else 0
        while (position := len(self._cached)) < len(tokens):
            end = position + PREFILL_CHUNK[self.device.kind]
            chunk = tokens[position : min(end, keep) if position < keep else end]
            known = min(chunk) >= 0 and max(chunk) < self.vocabulary
            require(known, f"token ids must be 0 to {self.vocabulary - 1}")
            wanted = min(len(chunk), position + len(chunk) - (len(tokens) - rows))
            with _runtime_errors(f"{self._path}: a run"):
                step = self._steps.get(len(chunk))
                if not step or new_turn:
                    step = _Step(self, len(chunk), max(wanted, 1), graph_id=-1, new_turn=new_turn)
                self.states.rewind(position)
                if keep and position == keep:
                    self.states.save()
                if position <= len(tokens) - guessed < position + len(chunk):
                    self.states.save(for_draft=True)
                self.states.position = None  # in case the run stops halfway
                step.run(chunk, position, outputs)
            finite = np.isfinite(step.outputs[outputs[0]]).all()
            require(finite, f"{self._path}: the logits are not finite: damaged weights, or an overflow")
            self._cached += chunk
            self.states.position = len(self._cached)
            new_turn = False
            yield step, wanted
