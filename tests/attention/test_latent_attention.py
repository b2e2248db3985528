"""Latent attention against the float64 formula: PagedAttention's LATENT layout, and a model's operator."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from attention.test_paged_attention import STEPS
from support.attention import Problem, attend
from support.golden import run_in_place, run_on_buffers
from support.harness import BF16, DEVICES, F16, F32, assert_close, open_session, relative_error
from support.single_node import ROUNDING, node_model, normal, wide

gpu = pytest.mark.gpu
every_step = pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
SCALE = 0.07


@dataclass
class Latent:
    step: list
    heads: int = 5
    size: int = 576
    value_size: int = 512
    pairs: int = 32
    page: int = 16
    dtype: np.dtype = F16
    sink: bool = False
    attributes: dict = field(default_factory=lambda: {"rotary_offset": 512})

    def __post_init__(self):
        """Pages are shuffled, and the places that hold no token are NaN."""
        pasts, new = np.int32(self.step).T
        longest, tokens = int((pasts + new).max()), int(new.sum())
        shape = {"heads": self.heads, "kv_heads": 1, "size": self.size, "pairs": self.pairs}
        self.formula = Problem(
            tokens, (), **shape, sink=self.sink, attributes=self.attributes | {"scale": SCALE}
        )
        per_entry = longest // self.page + 1
        table = np.random.default_rng(0).permutation(len(pasts) * per_entry).reshape(len(pasts), -1)
        cache = np.full((table.size, self.page, 1, self.size), np.nan, self.dtype)
        angles = 3 * normal((longest, self.pairs), np.float64)
        self.x = {
            "q": normal((tokens, self.heads * self.size), self.dtype, 1),
            "k": normal((tokens, self.size), self.dtype, 2),
            "cache": cache,
            "starts": np.int32([0, *new.cumsum()]),
            "pasts": pasts.copy(),
            "table": np.int32(table),
            "cos": np.cos(angles).astype(self.dtype) if self.pairs else None,
            "sin": np.sin(angles).astype(self.dtype) if self.pairs else None,
            "sink": normal(self.heads, self.dtype, 3) if self.sink else None,
        }
        for entry, past in enumerate(pasts):
            cache[self.places(entry, np.arange(past))] = normal((past, 1, self.size), self.dtype, 4 + entry)

    def places(self, entry, positions):
        return self.x["table"][entry, positions // self.page], positions % self.page

    def paged_model(self, **changes):
        x, names = self.x | changes, "q k v cache value_cache starts pasts table cos sin slots sink"
        return node_model(
            "com.microsoft::PagedAttention",
            [x.get(name) for name in names.split()],
            [self.dtype, x["cache"].dtype],
            declare_shapes=True,
            **{"num_heads": self.heads, "kv_num_heads": 1, "kv_cache_layout": "LATENT", "scale": SCALE}
            | {"v_head_size": self.value_size, "do_rotary": int(self.pairs > 0)}
            | self.attributes,
        )

    def check_paged(self):
        model, feeds = self.paged_model()
        like = {"out0": self.x["q"][:, : self.heads * self.value_size], "out1": self.x["cache"]}
        self.verify(*run_on_buffers(open_session(model, "gpu"), feeds, like, {"out1": "in3"}).values())

    def verify(self, output, cache, prepare_keys=wide):
        x, written = self.x, np.zeros(cache.shape[:2], bool)
        for entry, (past, new) in enumerate(self.step):
            rows, positions = slice(*x["starts"][entry : entry + 2]), np.arange(past + new)
            own = x | {"q": x["q"][None, rows], "k": prepare_keys(x["k"])[None, rows]}
            q, fresh = (self.formula.new_heads(own, name, 0, positions[past:]) for name in "qk")
            pages, within = self.places(entry, positions)
            keys, mapped = wide(cache[pages, within, 0]), pages >= 0
            keys[~mapped] = 0
            written[pages[past:][mapped[past:]], within[past:][mapped[past:]]] = True
            assert_close(keys[past:][mapped[past:]], fresh[0, mapped[past:]], ROUNDING[self.dtype])
            # With the keys as values, the result begins with that of the narrower values.
            whole = self.formula.attend(
                x, q, keys[None], keys[None], positions[past:], bias=np.where(mapped, 0, -np.inf)
            )
            expected = whole.reshape(new, self.heads, self.size)[..., : self.value_size]
            errors = [
                relative_error(ours, each.ravel()) for ours, each in zip(output[rows], expected, strict=True)
            ]
            assert np.max(errors, initial=0) <= 4 * ROUNDING[self.dtype]
        assert cache[~written].tobytes() == x["cache"][~written].tobytes()


FEATURES = {
    "glm": {"heads": 20, "attributes": {"rotary_offset": 512, "rotary_interleaved": 1}},
    "bf16": {"dtype": BF16, "page": 64},
    "narrow": {"size": 72, "value_size": 40, "pairs": 8, "page": 7, "attributes": {"rotary_offset": 24}},
    "window": {"pairs": 0, "sink": True, "attributes": {"local_window_size": 45, "softcap": 2.0}},
    "bidirectional": {"size": 128, "value_size": 128, "heads": 1, "attributes": {"is_causal": 0}},
}


def test_absorbing_gives_the_attention_of_whole_heads():
    """The formula that the other tests use, against keys and values that are really computed."""
    latents, queries = normal((9, 16), np.float64), normal((3, 9, 8), np.float64, 1)
    to_keys, to_values = normal((2, 3, 16, 8), np.float64, 2)
    absorbed = attend(queries @ to_keys.swapaxes(1, 2), latents[None], latents[None], SCALE) @ to_values
    assert_close(absorbed, attend(queries, latents @ to_keys, latents @ to_values, SCALE), 1e-12)


@gpu
@every_step
@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_the_latent_layout(step, feature):
    Latent(step, **feature).check_paged()


@gpu
def test_a_step_of_deepseeks_128_heads():
    Latent([(700, 1), (31, 1)], heads=128).check_paged()


@gpu
@pytest.mark.parametrize("step", ["decode", "prefill"])
def test_unmapped_pages_are_not_seen(step):
    case = Latent(STEPS[step])
    case.x["table"][:, 0::5] = -1
    case.check_paged()


@gpu
@pytest.mark.parametrize(
    ("name", "index", "value"), [("starts", 1, -5), ("pasts", 0, -1), ("table", (2, 0), 9999)]
)
def test_bad_lengths_and_tables_are_errors(name, index, value):
    case = Latent(STEPS["verify"])
    case.x[name][index] = value
    with pytest.raises(Exception, match=f"(sequence is|index) {value}[ ,]"):
        case.check_paged()


@gpu
def test_keys_that_are_too_wide_are_declined(capfd):
    with pytest.raises(Exception, match="PagedAttention"):  # the runtime has no CPU kernel to fall back on
        open_session(Latent(STEPS["verify"], size=640).paged_model()[0], "gpu")
    assert "up to 576 and 512" in capfd.readouterr().err


@every_step
@pytest.mark.parametrize(("rank", "rotated"), [(512, 64), (48, 16)])
@pytest.mark.parametrize("device", DEVICES)
def test_the_operator_of_a_model(device, rank, rotated, step):
    dtype, attributes = F32 if device == "cpu" else F16, {"rotary_offset": rank, "rotary_interleaved": 1}
    case = Latent(step, 5, rank + rotated, rank, rotated // 2, 64, dtype, attributes=attributes)
    x, weight, size = case.x, 1 + normal(rank, F32) / 4, rank + rotated
    positions = np.concatenate([np.arange(past, past + new) for past, new in step])
    pool = np.stack([np.zeros_like(x["cache"]), x["cache"]]).swapaxes(2, 3).copy()
    rotations = np.stack([x["cos"][positions], x["sin"][positions]])
    model, feeds = node_model(
        "ai.spillway::LatentAttention",
        [x["q"], x["q"], x["k"], pool, x["table"], x["starts"], x["pasts"], rotations, weight],
        layer=1,
        query_columns=[0, 5, rank, size],
        rotating_columns=[rank, 5, rotated, size],
        key_columns=[0, 1, size, size],
        scale=SCALE,
        k_norm_epsilon=0.5,
        rotary_interleaved=1,
    )
    output, pool = run_in_place(open_session(model, device), device, feeds, "in3", x["q"][:, : 5 * rank])

    def normalized(keys):
        latents, rest = np.split(wide(keys), [rank], axis=1)
        return np.hstack([latents / np.sqrt(np.mean(latents**2, 1, keepdims=True) + 0.5) * weight, rest])

    assert not pool[0].any()
    case.verify(output, pool[1].swapaxes(1, 2), normalized)
