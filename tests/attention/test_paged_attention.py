"""The GPU's PagedAttention against the formula on gathered pages."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from support.attention import CACHES, Problem, codes_of, quantize
from support.driver import Buffer, bind
from support.golden import check_golden, golden_cases, run_on_buffers
from support.harness import BF16, open_session, relative_error, run
from support.single_node import ROUNDING, node_model, normal, wide

pytestmark = pytest.mark.gpu

INPUTS = ["q", "k", "v", "past_k", "past_v", "starts", "pasts", "table", "cos", "sin", "slots", "sink"]
INPUTS += ["q_norm", "k_norm", "k_scale", "v_scale"]

# Each entry's past and new tokens.
STEPS = {
    "decode": [(37, 1), (0, 1), (700, 1), (64, 1)],
    "verify": [(130, 4), (15, 0), (15, 2), (3, 8)],
    "mixed": [(100, 1), (0, 23), (40, 1), (9, 1), (300, 1), (7, 0), (2, 1)],
    "prefill": [(0, 150), (5, 0), (300, 70), (31, 1)],
    "chunk": [(600, 33)],
    "many": [(i, 1 + i % 3) for i in range(70)],
}
FEATURES = {
    "plain": {},
    "packed-norm": {"packed": True, "pairs": 32, "norm": True, "dtype": BF16},
    "offset": {"size": 128, "pairs": 16, "attributes": {"rotary_offset": 72, "rotary_interleaved": 1}},
    "window": {"sink": True, "attributes": {"local_window_size": 20, "softcap": 2.0}},
    "bidirectional": {"attributes": {"is_causal": 0, "local_window_size": 9}},
    "wide": {"size": 512, "heads": 3, "kv_heads": 1},
    "int8": {"cache": "int8", "by_channel": True, "size": 256, "dtype": BF16, "pairs": 32},
    "int4": {"cache": "int4", "size": 128},
}
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)


@dataclass
class Paged:
    step: list
    page: int = 16
    heads: Problem = None  # its lengths are not used

    def __post_init__(self):
        self.heads = replace(self.heads or Problem(1, ()), tokens=sum(new for _, new in self.step))
        self.heads.totals = (max(self.heads.tokens, *map(sum, self.step)),)

    def inputs(self):
        """Pages are shuffled, and the spare ones are not in the table."""
        problem, batch = self.heads, len(self.step)
        x = problem.inputs()
        per_entry = max(map(sum, self.step)) // self.page + 1
        table = np.random.default_rng(0).permutation(batch * per_entry + 2)[2:].reshape(batch, -1)
        for entry, lengths in enumerate(self.step):
            table[entry, -(-sum(lengths) // self.page) :] = -1
        for seed, name in enumerate("kv"):
            cache = normal((table.size + 2, problem.kv_heads, self.page, problem.size), problem.dtype, seed)
            cache = quantize(wide(cache), x[f"{name}_scale"], problem.cache) if problem.cache else cache
            x[f"past_{name}"] = cache.swapaxes(1, 2).copy()
        pasts, new = np.int32(self.step).T
        return x | {"table": np.int32(table), "pasts": pasts.copy(), "starts": np.int32([0, *new.cumsum()])}

    def model(self, x):
        problem = self.heads
        x = x | {name: x[name][0] for name in "qkv"}
        if problem.packed:
            x |= {"q": np.concatenate([x["q"], x["k"], x["v"]], -1), "k": None, "v": None}
        fixed = {
            "num_heads": problem.heads,
            "kv_num_heads": problem.kv_heads,
            "do_rotary": int(problem.pairs > 0),
        }
        fixed |= problem.quantization() | (
            {"k_cache_dtype": problem.cache, "v_cache_dtype": problem.cache} if problem.cache else {}
        )
        types = [problem.dtype, *[CACHES.get(problem.cache, problem.dtype)] * 2]
        return node_model(
            "com.microsoft::PagedAttention",
            [x.get(name) for name in INPUTS],
            types,
            declare_shapes=True,
            **fixed,
            **problem.attributes,
        )

    def run(self, x):
        model, feeds = self.model(x)
        like = {"out0": x["q"][0], "out1": x["past_k"], "out2": x["past_v"]}
        return run_on_buffers(
            open_session(model, "gpu"), feeds, like, {"out1": "in3", "out2": "in4"}
        ).values()

    def verify(self, x, output, keys, values):
        problem, untouched = self.heads, np.ones(keys.shape[:2], bool)
        for entry, (past, new) in enumerate(self.step):
            rows, places = slice(*x["starts"][entry : entry + 2]), np.arange(past + new)
            pages, within = x["table"][entry, places // self.page], places % self.page
            own = x | {name: x[name][:, rows] for name in "qkv"}
            q, *fresh = (problem.new_heads(own, name, 0, places[past:]) for name in "qkv")
            slots = x["slots"][rows] if "slots" in x else (pages * self.page + within)[past:]
            written = np.divmod(slots[slots >= 0], self.page)
            untouched[written] = False
            seen = []
            for name, cache, exact in zip("kv", (keys, values), fresh, strict=True):
                if len(written[0]):
                    problem.check_stored(x, name, cache[written].swapaxes(0, 1), exact[:, slots >= 0])
                seen.append(problem.decode(x, name, cache[pages, within].swapaxes(0, 1)))
            expected = problem.attend(x, q, *seen, places[past:], bias=np.where(pages < 0, -np.inf, 0))
            errors = [relative_error(*pair) for pair in zip(output[rows], expected, strict=True)]
            assert np.max(errors, initial=0) <= 4 * ROUNDING[problem.dtype]
        np.testing.assert_array_equal(keys[untouched], x["past_k"][untouched])
        np.testing.assert_array_equal(values[untouched], x["past_v"][untouched])

    def check(self, x=None):
        x = x or self.inputs()
        self.verify(x, *self.run(x))


@every_step
@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_features(step, feature):
    Paged(step, 16, Problem(1, (), **feature)).check()


@every_step
@pytest.mark.parametrize("page", [1, 7, 48, 256])
def test_page_sizes(step, page):
    Paged(step, page).check()


@every_step
def test_slots_choose_what_is_written(step):
    case = Paged(step)
    x = case.inputs()
    places = [(entry, place) for entry, (past, new) in enumerate(step) for place in range(past, past + new)]
    x["slots"] = np.int32([x["table"][entry, place // 16] * 16 + place % 16 for entry, place in places])
    x["slots"][1::3] = -1
    case.check(x)


@every_step
def test_unmapped_pages_are_not_seen(step):
    case = Paged(step)
    x = case.inputs()
    x["table"][:, 0::5] = -1
    case.check(x)


@pytest.mark.parametrize("cache", [None, "int8"])
def test_more_tiles_than_multiprocessors(cache):
    """On Hopper each block takes several in turn. Some are empty, and only some lack pages."""
    step = [(0, 150), (5, 0), (600, 70), (31, 1), (300, 129)] * 6
    case = Paged(step, heads=Problem(1, (), heads=16, kv_heads=8, size=128, cache=cache))
    x = case.inputs()
    x["table"][::4, 7] = -1
    case.check(x)


def test_caches_that_are_not_bound_in_place():
    case = Paged(STEPS["verify"])
    x = case.inputs()
    model, feeds = case.model(x)
    case.verify(x, *run(open_session(model, "gpu"), feeds))


def test_a_graph_replays_with_other_lengths():
    steps = [[(10, 1), (200, 3)], [(10, 1), (200, 3)], [(200, 2), (0, 2)], [(199, 4), (5, 0)]]
    x = Paged(steps[0]).inputs()
    model, feeds = Paged(steps[0]).model(x)
    session = open_session(model, "gpu", provider_options={"enable_cuda_graph": "1"})
    inputs = {name: Buffer(value) for name, value in feeds.items()}
    outputs = {"out0": Buffer(x["q"][0]), "out1": inputs["in3"], "out2": inputs["in4"]}
    binding = bind(session, inputs, outputs)
    for case in map(Paged, steps):
        x = case.inputs()
        for name, value in case.model(x)[1].items():
            inputs[name].write(value)
        session.run_with_iobinding(binding)
        case.verify(x, *(buffer.read() for buffer in outputs.values()))


@pytest.mark.parametrize("step", ["verify", "prefill"])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("starts", 0, 1),
        ("starts", 1, -5),
        ("starts", 2, 2**31 - 1),
        ("starts", -1, 999),
        ("pasts", 0, -1),
        ("pasts", 2, 2**31 - 1),
        ("table", (2, 0), 9999),
        ("table", (0, 0), -2),
        ("slots", 0, 2**31 - 1),
        ("slots", 1, -2),
    ],
)
def test_bad_lengths_and_tables_are_errors(step, name, index, value):
    case = Paged(STEPS[step])
    x = case.inputs()
    if name == "slots":
        x["slots"] = np.full(case.heads.tokens, -1, np.int32)
    x[name][index] = value
    with pytest.raises(Exception, match=f"(sequence is|index) {value}[ ,]"):
        case.run(x)


@pytest.mark.parametrize("name", [name for name in golden_cases("attention") if name.startswith("paged")])
def test_matches_recorded_outputs_of_the_cuda_provider(name):
    check_golden("attention", name, 0.05 if "int" in name else 0.03, codes_of)
