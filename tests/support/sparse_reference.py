"""The sparse attention operators in float64. Each takes its inputs and attributes by name, and gives its
outputs by name, with NaN where one is unspecified. `stored` are outputs whose rounding is checked apart: the
queries see them in place of the formula's own."""

import numpy as np

from support.attention import attend
from support.single_node import wide


def _normalize(heads, weight, epsilon):
    return heads / np.sqrt(np.mean(heads**2, -1, keepdims=True) + epsilon) * wide(weight)


def _turn(heads, first, second, cos, sin):
    """The tables have a column for each pair, or one for each of `first` and then of `second`."""
    a, b, pairs, heads = heads[..., first], heads[..., second], len(first), heads.copy()
    heads[..., first] = a * cos[..., :pairs] - b * sin[..., :pairs]
    heads[..., second] = b * cos[..., -pairs:] + a * sin[..., -pairs:]
    return heads


class _Indexer:
    def __init__(self, x, attributes):
        self.x, self.option = x, attributes.get
        self.gated, self.ratio = attributes["policy_mode"] == "csa", attributes["compress_ratio"]
        self.size, self.each = len(x["q_norm"]), 1 if self.gated else self.ratio
        self.kept = attributes.get("index_topk") or attributes["token_budget"] // self.ratio
        self.width = attributes.get("max_output_entries", (self.kept + 1) * self.each - 1)
        q = wide(x["q"])
        self.q, self.k = (q, wide(x["k"])) if "k" in x else (q[..., : -self.size], q[..., -self.size :])
        self.chosen, self.scores = [], []

    def prepare(self, heads, norm, request, positions):
        heads = _normalize(heads, self.x[norm], self.option("epsilon", 1e-6))
        tables = [
            self.x[name][request] if self.x[name].ndim == 3 else self.x[name] for name in ("cos", "sin")
        ]
        cos, sin = (wide(table[np.clip(positions, 0, len(table) - 1)]) for table in tables)
        width = cos.shape[-1]
        first = np.arange(self.size - 2 * width, self.size, 2) if self.gated else np.arange(width // 2)
        return _turn(heads, first, first + (1 if self.gated else width // 2), cos, sin)

    def pool(self, keys, gates, overlap):
        """The unprepared entries of the rows from `overlap` on, and the first row that is still needed."""
        ratio, size = self.ratio, self.size
        count = (len(keys) - overlap) // ratio
        if not self.gated:
            return keys[: count * ratio].reshape(count, ratio, size).mean(1), count * ratio
        entries = np.zeros((count, size))
        for i, own in enumerate(overlap + ratio * np.arange(count)):
            parts = [(own, slice(size, None))] + [(own - ratio, slice(size))] * bool(own)
            values = np.concatenate([keys[at : at + ratio, half] for at, half in parts])
            logits = np.concatenate(
                [(gates[at : at + ratio] + wide(self.x["bias"]))[:, half] for at, half in parts]
            )
            with np.errstate(invalid="ignore"):
                weights = np.exp(logits - logits.max(0))
            entries[i] = np.nan_to_num((weights * values).sum(0) / weights.sum(0))
        return entries, overlap + (count - 1) * ratio if count else 0

    def select(self, token, request, position, entries, places=None):
        """`token` indexes the inputs. For QSA, `places` are the tokens that it sees."""
        q = self.prepare(self.q[token].reshape(-1, self.size), "q_norm", request, position)
        seen = max(int(position) + 1, 0) if self.gated else len(places)
        scores = np.maximum(entries[: seen // self.ratio] @ q.T, 0) * self.option("scale", self.size**-0.5)
        if self.gated:
            scores *= wide(self.x["mixing"][token]) * self.option("head_weight_scale", len(q) ** -0.5)
        scores = scores.sum(1)
        best = np.argsort(-scores, kind="stable")[: self.kept]
        if not self.gated:
            whole = len(scores) * self.ratio
            by_token = np.full(places.max(initial=0) + 1, np.nan)
            by_token[places[:whole]] = np.repeat(scores, self.ratio)
            best, scores = [*places[:whole].reshape(-1, self.ratio)[best].ravel(), *places[whole:]], by_token
        self.add(best, scores)

    def add(self, chosen=(), scores=()):
        self.chosen.append(np.int32([*chosen, *[-1] * (self.width - len(chosen))]))
        self.scores.append(scores)


def dense_indexer(x, attributes, stored=None):
    """`scores` has for each query the score of every index that it could choose."""
    indexer, past = _Indexer(x, attributes), wide(x["past_key"])
    ratio, (batch, tokens) = indexer.ratio, x["q"].shape[:2]
    held = int(x["past_length"][0]) if "past_length" in x else past.shape[1]
    present, buffers = [], []
    for b in range(batch):
        if indexer.gated:
            keys, gates = (
                np.concatenate([wide(x["buffer"][i, b]), wide(x[n][b])]) for i, n in enumerate(["k", "gate"])
            )
            new, start = indexer.pool(keys, gates, x["buffer"].shape[2] // ratio * ratio)
            new = indexer.prepare(new, "k_norm", b, (held + np.arange(len(new))) * ratio)
            buffers.append([keys[start:], gates[start:]])
        else:
            new = indexer.k[b]
        present.append(np.concatenate([past[b, :held], new, past[b, held + len(new) :] * np.nan]))
        if indexer.gated:
            entries = wide(stored["present_key"][b] if stored else present[b])[: held + len(new)]
            for s in range(tokens):
                indexer.select((b, s), b, x["positions"][b, s], entries)
            continue
        places = np.flatnonzero(x["mask"][b, : held + tokens]) if "mask" in x else np.arange(held + tokens)
        entries, end = indexer.pool(present[b][places], None, 0)
        entries = indexer.prepare(entries, "k_norm", b, places[:end:ratio])
        for s in range(tokens):
            indexer.select((b, s), b, held + s, entries, places[places <= held + s])
    outputs = {"chosen": np.reshape(indexer.chosen, (batch, tokens, -1)), "present_key": np.stack(present)}
    return outputs | {"buffer_out": np.swapaxes(buffers, 0, 1) if buffers else None, "scores": indexer.scores}


def packed_indexer(x, attributes, stored=None):
    indexer, starts = _Indexer(x, attributes), x["starts"]
    ratio, gated, batch = indexer.ratio, indexer.gated, len(x["past"])
    reuses = "mode" in x and x["mode"][0] == 1
    holds = reuses and (not gated or attributes.get("indexshare_state_policy") == "hold")
    tokens = len(x["merged"] if reuses else x["q"])
    y = {f"{name}_out": wide(x[name]) for name in ("state", "buffer", "gate_buffer") if name in x}
    y |= {"lengths_out": x["lengths"].copy(), "state_status": np.zeros(batch, np.int32)}
    y["state_update"] = np.zeros((batch, attributes.get("state_update_capacity", 0), indexer.size))
    ordered = starts[0] == 0 and starts[-1] == tokens and (starts[1:] >= starts[:-1]).all()
    rejected = np.full(tokens, int(not ordered and not holds), np.int32)
    for b in range(0 if holds else batch):
        own, past, state = (
            np.arange(*starts[b : b + 2]) if ordered else [],
            int(x["past"][b]),
            y["state_out"][b],
        )
        y["lengths_out"][b] = np.clip(x["lengths"][b], 0, [len(state), ratio * (1 + gated) - 1])
        held, pending = map(int, y["lengths_out"][b])
        valid = ordered and (y["lengths_out"][b] == x["lengths"][b]).all() and past >= 0
        if not valid or (not gated and past != held * ratio + pending):
            y["state_status"][b] = rejected[own] = 1
        elif held + (pending % ratio + len(own)) // ratio > len(state):
            y["state_status"][b] = rejected[own] = 2
        if y["state_status"][b]:
            for _ in own:
                indexer.add()
            continue
        keys = np.concatenate([wide(x["buffer"][b, :pending]), indexer.k[own]])
        gates = np.concatenate([wide(x["gate_buffer"][b, :pending]), wide(x["gate"][own])]) if gated else None
        new, start = indexer.pool(keys, gates, pending // ratio * ratio)
        state[held : held + len(new)] = new = indexer.prepare(
            new, "k_norm", b, (held + np.arange(len(new))) * ratio
        )
        y["lengths_out"][b] = held + len(new), len(keys) - start
        for name, rows in (("buffer_out", keys), ("gate_buffer_out", gates))[: 1 + gated]:
            y[name][b, : len(rows) - start] = rows[start:]
        if "capture" in x and x.get("active", [1])[0]:
            for i in range(min(x["capture"][b], len(own), len(y["state_update"][b]))):
                closes = (pending + i + 1) % ratio == 0
                y["state_update"][b, i] = new[(pending + i) // ratio] if closes else keys[pending + i]
        entries = wide(stored["state_out"][b] if stored else state)[: held + len(new)]
        for i, token in enumerate([] if reuses else own):
            position = x["positions"][token] if gated else past + i
            indexer.select(token, b, position, entries, np.arange(past + i + 1))

    y["share_status"] = np.zeros(tokens, np.int32)
    if reuses or not ordered:
        indexer.chosen, indexer.scores = [], []
    if reuses:
        fits = (x["merged_counts"] >= 0) & (x["merged_counts"] <= indexer.width)
        y["share_status"] = np.where(x["merged_status"], x["merged_status"], np.where(fits, rejected, 1))
    for i in range(len(indexer.chosen), tokens):
        indexer.add(x["merged"][i, : x["merged_counts"][i]] if reuses and not y["share_status"][i] else ())
    chosen = np.int32(indexer.chosen).reshape(tokens, indexer.width)
    return y | {"chosen": chosen, "counts": np.int32((chosen >= 0).sum(1)), "scores": indexer.scores}


def merge(x, attributes, stored=None):
    width, count = attributes["max_output_entries"], len(x["rows"])
    chosen, status = np.full((count, width), -1, np.int32), np.ones(count, np.int32)
    for i, row in enumerate(x["rows"]):
        if not (0 <= row < len(x["base"]) and 0 <= x["base_counts"][row] <= x["base"].shape[1]):
            continue
        if "first" in x:
            valid, added = 0 <= x["first"][i] <= x["end"][i], range(x["first"][i], x["end"][i])[: width + 1]
        else:
            valid, added = 0 <= x["more_counts"][i] <= x["more"].shape[1], x["more"][i, : x["more_counts"][i]]
        union = list(dict.fromkeys([*x["base"][row, : x["base_counts"][row]], *added]))
        status[i] = 1 if not valid or min(union, default=0) < 0 else 2 * (len(union) > width)
        if status[i] == 0:
            chosen[i, : len(union)] = union
    return {"chosen": chosen, "counts": np.int32((chosen >= 0).sum(1)), "status": status}


class _Attention:
    def __init__(self, x, attributes):
        self.x, self.option = x, attributes.get
        self.heads, self.kv_heads = attributes["num_heads"], attributes["kv_num_heads"]
        rows = np.concatenate([wide(x[name]) for name in "qkv" if name in x], -1)
        self.size = rows.shape[-1] // (self.heads + 2 * self.kv_heads)
        rows = rows.reshape(-1, self.heads + 2 * self.kv_heads, self.size)
        self.new = dict(zip("qkv", np.split(rows, [self.heads, -self.kv_heads], 1), strict=True))
        self.output = np.zeros((len(rows), self.heads * self.size))

    def scale(self, name):
        scale = wide(self.x.get(f"{name}_scale", 1))
        return scale.reshape(self.kv_heads, self.size) if scale.size > 1 else scale.item()

    def prepared(self, name, token, position):
        """[heads, size]; keys and values in the cache's units."""
        heads, x = self.new[name][token], self.x
        if f"{name}_norm" in x:
            heads = _normalize(heads, x[f"{name}_norm"], self.option("qk_norm_epsilon", 1e-6))
        if name != "v" and self.option("do_rotary"):
            pairs, step = x["cos"].shape[1], 2 if self.option("rotary_interleaved") else 1
            first = self.option("rotary_offset", 0) + step * np.arange(pairs)
            second = first + (1 if step == 2 else pairs)
            heads = _turn(heads, first, second, wide(x["cos"][position]), wide(x["sin"][position]))
        return np.clip(heads / self.scale(name), -128, 127) if f"{name}_scale" in x else heads

    def attend(self, token, position, place, total, read, auxiliary):
        """`read(name, places)` gives those of the cache that are mapped, and `auxiliary` the keys and values
        there, all as [places, heads, size]."""
        x, end = self.x, place + 1 if self.option("is_causal", 1) else total
        chosen = x["chosen"][token, : x["counts"][token]]
        local = self.option("attention_mode") == "local_plus_selected"
        window = np.arange(max(place + 1 - self.option("local_window_size", total), 0) if local else end, end)
        places = window if auxiliary else np.union1d(window, chosen[(chosen >= 0) & (chosen < end)])
        both = [wide(read(name, places)) * self.scale(name) for name in "kv"]
        for i, rows in enumerate(auxiliary):
            rows = wide(rows[chosen[(chosen >= 0) & (chosen < len(rows))]])
            both[i] = np.concatenate([both[i], np.broadcast_to(rows, (len(rows), self.kv_heads, self.size))])
        sink = (
            wide(x["sink"])[:, None, None] if "sink" in x else 0 if self.option("smooth_softmax") else -np.inf
        )
        q, (k, v) = self.prepared("q", token, position)[:, None], (each.swapaxes(0, 1) for each in both)
        self.output[token] = attend(q, k, v, self.option("scale"), self.option("softcap"), 0, sink).ravel()


def dynamic_attention(x, attributes, stored=None):
    """For valid selections."""
    layer, (batch, tokens) = _Attention(x, attributes), x["q"].shape[:2]
    y = {}
    for name in "kv":
        past = wide(x.get(f"past_{name}", np.zeros((batch, layer.kv_heads, 0, layer.size))))
        y[f"present_{name}"] = np.pad(
            past, [(0, 0), (0, 0), (0, max(x["total"][0] - past.shape[2], 0)), (0, 0)]
        )
    for b, s in np.ndindex(batch, tokens):
        token, place = b * tokens + s, x["last"][b] + 1 - tokens + s
        position = x["positions"][b, s] if "positions" in x else place
        for name in "kv":
            y[f"present_{name}"][b, :, place] = layer.prepared(name, token, position)

        def read(name, places, b=b):
            return (stored or y)[f"present_{name}"][b][:, places].swapaxes(0, 1)

        auxiliary = [x.get(name, x["aux_k"])[b].swapaxes(0, 1) for name in ("aux_k", "aux_v") if "aux_k" in x]
        layer.attend(token, position, place, place + 1, read, auxiliary)
    return y | {"y": layer.output.reshape(batch, tokens, -1), "validation": np.int32([0])}


def paged_attention(x, attributes, stored=None):
    layer, page = _Attention(x, attributes), x["k_cache"].shape[1]
    y = {f"{name}_cache_out": wide(x[f"{name}_cache"]) for name in "kv"}
    steps = [
        (token, b, past + token - x["starts"][b], past + x["starts"][b + 1] - x["starts"][b])
        for b, past in enumerate(x["past"])
        for token in range(*x["starts"][b : b + 2])
    ]
    for token, b, place, _ in steps:
        slot = x["slots"][token] if "slots" in x else x["pages"][b, place // page] * page + place % page
        for name in "kv" if slot >= 0 else "":
            y[f"{name}_cache_out"][divmod(slot, page)] = layer.prepared(name, token, place)
    for token, b, place, total in steps:

        def read(name, places, table=x["pages"][b]):
            places = places[table[places // page] >= 0]
            return (stored or y)[f"{name}_cache_out"][table[places // page], places % page]

        auxiliary = [
            x.get(name, x["aux_k"])[b, : x["aux_lengths"][b]] for name in ("aux_k", "aux_v") if "aux_k" in x
        ]
        layer.attend(token, place, place, total, read, auxiliary)
    return y | {"y": layer.output}
