"""A chain of expert layers with residual connections, its float64 reference, and sessions that offload it."""

import uuid

import numpy as np
import onnx
from onnx import external_data_helper, helper

import onnxruntime_ep_spillway as spillway
from support import driver, packed
from support.harness import F16, F32, assert_close, make_model, open_session, run
from support.runtime_models import run_options

OFFLOAD = "session.moe.offload."
# Gate, up and down differ within a layer, and the layers' experts fall into three sizes.
MIXED = [
    ("Q4_K", "Q4_K", "Q6_K"),
    ("Q4_0", "Q5_K", "Q8_0"),
    ("Q4_K", "Q4_K", "Q6_K"),
    ("Q6_K", "Q6_K", "F16"),
]


FLOAT16_BOUND = 3e-3  # a few roundings to 11 bits in each of four layers
OFFLOAD_BOUND = 3e-2  # where the CPU quantizes activations


class Stack:
    """`fusion` is BlockQuantizedMoE's `swiglu_fusion`, with biases; None makes MoEPacked nodes."""

    def __init__(self, formats=MIXED, experts=16, top_k=4, width=512, inner=256, dtype=F16, fusion=None):
        self.experts, self.top_k, self.width, self.dtype = experts, top_k, width, dtype
        self.constants, self.layers, nodes = {}, [], []
        rng = np.random.default_rng(0)
        for i, names in enumerate(formats):
            shapes = [(experts, inner, width)] * 2 + [(experts, width, inner)]
            banks = [packed.random_packed(rng, *each) for each in zip(names, shapes, strict=True)]
            biases = [None if fusion is None else rng.normal(0, 0.1, s[:2]).astype(dtype) for s in shapes]
            self.layers.append((list(map(packed.decode, banks, names)), biases))
            nodes.append(self._node(i, names, banks, biases, fusion))
            nodes.append(helper.make_node("Add", [f"x{i}", f"moe{i}"], [f"x{i + 1}"]))
        self.output = f"x{len(formats)}"
        inputs = {"x0": (dtype, ["rows", width])}
        inputs |= {f"scores{i}": (F32, ["rows", experts]) for i in range(len(formats))}
        self.model = make_model(nodes, inputs, {self.output: inputs["x0"]}, self.constants)

    def _node(self, i, names, banks, biases, fusion):
        def constant(array):
            self.constants[name := f"c{len(self.constants)}"] = array
            return name

        inputs = [f"x{i}", f"scores{i}"]
        attributes = {"k": self.top_k, "normalize_routing_weights": 1, "activation_type": "swiglu"}
        if fusion is None:
            kind, domain = "MoEPacked", "com.microsoft"
            inputs += map(constant, banks)
            for projection, name in zip(("gate", "up", "down"), names, strict=True):
                attributes[f"{projection}_type"] = packed.format_id(name)
        else:
            kind, domain = "BlockQuantizedMoE", "pkg.nxrt"
            gate, up, down = zip(names, banks, biases, strict=True)
            parts = [gate, down, up]
            if fusion:
                joined = [np.stack(pair, 3 - fusion) for pair in zip(gate[1:], up[1:], strict=True)]
                parts = [(gate[0], *(a.reshape(self.experts, -1, *a.shape[3:]) for a in joined)), down]
            for number, (name, bank, bias) in enumerate(parts, 1):
                inputs += [
                    constant(bank.reshape(*bank.shape[:2], -1, packed.block_size(name)[1])),
                    constant(bias),
                ]
                attributes[f"fc{number}_format"] = name.lower()
            attributes["swiglu_fusion"] = fusion
        return helper.make_node(kind, inputs, [f"moe{i}"], f"layer{i}", domain=domain, **attributes)

    def save(self, folder, start=0):
        """Writes the model with its experts in weights.bin, back to back from byte `start`."""
        model = onnx.ModelProto.FromString(self.model.SerializeToString())
        with (folder / "weights.bin").open("wb") as file:
            file.seek(start)
            for tensor in model.graph.initializer:
                if tensor.data_type == onnx.TensorProto.UINT8:
                    external_data_helper.set_external_data(
                        tensor, "weights.bin", file.tell(), len(tensor.raw_data)
                    )
                    file.write(tensor.raw_data)
                    tensor.ClearField("raw_data")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    def feeds(self, rng, rows, favourites=()):
        """Random inputs whose routers prefer `favourites`."""
        feeds = {"x0": rng.standard_normal((rows, self.width)).astype(self.dtype)}
        for i in range(len(self.layers)):
            feeds[f"scores{i}"] = rng.standard_normal((rows, self.experts), np.float32)
            feeds[f"scores{i}"][:, list(favourites)] += 20
        return feeds

    def change(self, feeds, output):
        """What the layers added to the input, so that the residual cannot hide their error."""
        return np.asarray(output, np.float64) - feeds["x0"].astype(np.float64)

    def reference(self, feeds, reroute=lambda chosen, weights, scores: (chosen, weights)):
        x = feeds["x0"].astype(np.float64)
        for i, (weights, biases) in enumerate(self.layers):
            routes = reroute(*packed.route(feeds[f"scores{i}"], self.top_k), feeds[f"scores{i}"])
            x = x + packed.expert_layer(x, routes, *weights, biases=biases)
        return self.change(feeds, x)


class Runner:
    """A GPU session of a stack. With `graphs`, each row count up to 8 is captured and replayed."""

    def __init__(self, stack, model, share=None, graphs=False, **options):
        self.stack, self.graphs, self._bound = stack, graphs, {}
        ours = {option.key.rpartition(".")[2]: option.key for option in spillway.option_table()}
        config = {ours[name]: value for name, value in options.items()}
        config["ep.spillway.session_id"] = self._id = uuid.uuid4().hex
        if share is not None:
            config = {OFFLOAD + "mode": "required", "ep.spillway.device_expert_share": share} | config
        self.session = open_session(model, "gpu", config, {"enable_cuda_graph": str(int(graphs))})

    def statistics(self):
        return spillway.Attachment(spillway.devices()[0], self._id).statistics()

    def __call__(self, feeds, **entries):
        if not self.graphs:
            return self.stack.change(feeds, run(self.session, feeds, run_options(**entries))[0])
        rows = len(feeds["x0"])
        if rows not in self._bound:
            inputs = {name: driver.Buffer(array) for name, array in feeds.items()}
            output = driver.Buffer(feeds["x0"])
            self._bound[rows] = inputs, output, driver.bind(self.session, inputs, {self.stack.output: output})
        inputs, output, binding = self._bound[rows]
        for name, array in feeds.items():
            inputs[name].write(array)
        output.write(np.nan)
        self.session.run_with_iobinding(
            binding, run_options(gpu_graph_id=rows if rows <= 8 else -1, **entries)
        )
        return self.stack.change(feeds, output.read())


def check(runner, rng, row_counts, bound, **routing):
    for rows in row_counts:
        feeds = runner.stack.feeds(rng, rows, **routing)
        assert_close(runner(feeds), runner.stack.reference(feeds), bound)
