"""Times the models that `ordinary_graphs.py` exports: in a CUDA graph on Spillway, and in eager PyTorch.

Both get inputs on the GPU and may use TF32. A time is the median of runs that each wait for the GPU.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import torch

import onnxruntime_ep_spillway as spillway
from ordinary_graphs import NAMES, inputs_of, load, module_of


def milliseconds(step):
    times = []
    for _ in range(40):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[10:]) * 1e3


def on_spillway(model, inputs, like):
    options = ort.SessionOptions()
    for value in model.graph.input:  # so that the runtime folds the arithmetic on shapes
        for axis, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=True):
            if axis.dim_param:
                options.add_free_dimension_override_by_name(axis.dim_param, size)
    options.add_provider_for_devices([spillway.devices()[0].ep_device], {"enable_cuda_graph": "1"})
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    binding, output = session.io_binding(), torch.full_like(like, np.nan)
    for bind, tensors in (
        (binding.bind_input, inputs),
        (binding.bind_output, {model.graph.output[0].name: output}),
    ):
        for name, x in tensors.items():
            bind(name, "cuda", 0, np.dtype(str(x.dtype).removeprefix("torch.")).type, x.shape, x.data_ptr())
    torch.cuda.synchronize()
    result = milliseconds(lambda: session.run_with_iobinding(binding))
    assert output.isfinite().all()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=NAMES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("high")
    for name in arguments.models:
        module = module_of(name, arguments.folder, pretrained=False).cuda()
        for dtype in ("float32", "float16"):
            model, module = load(name, arguments.folder, np.dtype(dtype)), module.to(getattr(torch, dtype))
            for batch in arguments.batches:
                inputs = {key: torch.from_numpy(x).cuda() for key, x in inputs_of(name, batch, dtype).items()}
                theirs = milliseconds(lambda module=module, inputs=inputs: module(*inputs.values()))
                ours = on_spillway(model, inputs, module(*inputs.values()))
                print(f"{name:16} {dtype} batch {batch:3}: {ours:7.3f} ms, PyTorch {theirs:7.3f}", flush=True)


if __name__ == "__main__":
    main()
