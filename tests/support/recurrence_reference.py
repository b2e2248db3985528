"""The recurrences and causal convolutions in float64, token by token, with the operators' own signatures."""

import itertools

import numpy as np

from support.single_node import wide
from support.stateful import window_of


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def recur(state, query, key, value, decay, beta):
    """`state` is [heads, key, value]; the others are [tokens, heads, size], where fewer heads are shared.
    Returns the outputs, the states from the given one on, and the deltas."""
    heads = len(state)
    outputs = max(heads, query.shape[1])
    query, key = query.repeat(outputs // query.shape[1], 1), key.repeat(heads // key.shape[1], 1)
    output, states, deltas = np.zeros((len(query), outputs, value.shape[2])), [state], value.copy()
    for t in range(len(query)):
        state = state * decay[t, :, :, None]
        if beta is not None:
            deltas[t] = beta[t] * (value[t] - np.einsum("hkv,hk->hv", state, key[t]))
        state = state + key[t, :, :, None] * deltas[t, :, None, :]
        output[t] = np.einsum("hkv,hk->hv", state.repeat(outputs // heads, 0), query[t])
        states = [*states[-8:], state]
    return output, states, deltas


def gated_delta_net(*inputs, **attributes):
    query, key, value, starts, decay, beta, state, a_log, bias, counts, active = (*inputs, *[None] * 8)[:11]
    if key is None:
        _, heads, value_size, key_size = state.shape
        width = (query.shape[-1] - heads * value_size) // 2
        query, key, value = (
            part.reshape(*part.shape[:-1], -1, size)
            for part, size in zip(
                np.split(query, [width, 2 * width], -1), (key_size, key_size, value_size), strict=True
            )
        )
    shape = value.shape
    query, key, value = (wide(x).reshape(-1, *x.shape[-2:]) for x in (query, key, value))
    (tokens, heads, value_size), key_size = value.shape, key.shape[2]
    if starts is None:
        batch = shape[0] if len(shape) == 4 else len(state)
        starts = np.arange(batch + 1) * (tokens // batch)
    state = np.zeros((len(starts) - 1, heads, value_size, key_size)) if state is None else wide(state)

    if attributes.get("qk_l2_norm"):
        query, key = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in (query, key))
    query = query * attributes.get("scale", key_size**-0.5)
    decay = np.zeros((tokens, heads, 1)) if decay is None else wide(decay).reshape(tokens, heads, -1)
    if (activation := attributes.get("gate_activation", "none")) != "none":
        rate, x = np.exp(wide(a_log))[:, None], decay + bias.reshape(heads, -1)
        bound = attributes.get("gate_lower_bound", -5)
        decay = bound * sigmoid(rate * x) if activation in ("sigmoid", "kda") else -rate * np.logaddexp(0, x)
    decay = np.exp(decay)
    if beta is not None:
        beta = wide(beta).reshape(tokens, heads, 1)
        beta = sigmoid(beta) if attributes.get("beta_activation") == "sigmoid" else beta

    capacity = attributes.get("state_update_capacity", 0)
    output, updates = np.zeros(value.shape), []
    for b, span in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
        rates = None if beta is None else beta[span]
        output[span], states, deltas = recur(
            state[b].swapaxes(1, 2).copy(), query[span], key[span], value[span], decay[span], rates
        )
        state[b] = states[-1].swapaxes(1, 2)
        count = np.clip(counts[b], 0, min(capacity, len(deltas))) if capacity else 0
        rest = ((0, capacity - count), (0, 0), (0, 0))
        parts = [np.pad(x[:count], rest, constant_values=np.nan) for x in (decay[span], key[span], deltas)]
        updates.append(np.concatenate(parts, axis=None))
    updates = np.stack(updates)
    return output.reshape(shape), state, updates if active is None or active[0] else np.zeros_like(updates)


def linear_attention(query, key, value, state, decay, beta, *, q_num_heads, kv_num_heads, **attributes):
    batch, length, _ = query.shape
    key_size, value_size = query.shape[2] // q_num_heads, value.shape[2] // kv_num_heads
    rule, window = attributes.get("update_rule", "gated_delta"), attributes.get("state_window", 0)
    shape = (batch, kv_num_heads, key_size, value_size)
    state = np.zeros(shape) if state is None else wide(state).reshape(-1, *shape)[-1]
    query = wide(query).reshape(batch, length, -1, key_size) * attributes.get("scale", key_size**-0.5)
    key, value = (
        wide(key).reshape(batch, length, -1, key_size),
        wide(value).reshape(batch, length, -1, value_size),
    )
    decay = np.exp(wide(decay)) if "gated" in rule else np.ones((batch, length, kv_num_heads))
    decay = decay.reshape(batch, length, kv_num_heads, -1)
    beta = wide(beta)[..., None] if "delta" in rule else [None] * batch
    outputs, states, _ = zip(*map(recur, state, query, key, value, decay, beta), strict=True)
    present = np.stack([window_of(each, window) for each in states], axis=1 if window else 0)
    return np.stack(outputs).reshape(batch, length, -1), present


def linear_attention_gate(a, bias, scale, b):
    return scale * np.logaddexp(0, wide(a) + bias), None if b is None else sigmoid(wide(b))


def convolve(samples, length, weight, bias, attributes):
    """The last `length` outputs, where `samples` is [..., positions, channels]."""
    taps, dilation = weight.shape[2], attributes.get("dilation", 1)
    positions = np.arange(samples.shape[-2] - length, samples.shape[-2])
    sums = sum(
        wide(weight[:, 0, j]) * samples[..., positions - (taps - 1 - j) * dilation, :] for j in range(taps)
    )
    sums = sums if bias is None else sums + wide(bias)
    return sums if attributes.get("activation", "none") == "none" else sums * sigmoid(sums)


def first_rows(rows, count, capacity):
    kept = rows[: np.clip(count, 0, capacity)]
    return np.pad(kept, ((0, capacity - len(kept)), (0, 0)))


def causal_conv(x, weight, bias, state, **attributes):
    last, window = attributes.get("channels_last", 0), attributes.get("state_window", 0)
    state_last = attributes.get("state_channels_last", last)
    history = attributes.get("state_length", (weight.shape[2] - 1) * attributes.get("dilation", 1))
    batch, channels, start = len(x), len(weight), attributes.get("input_channel_offset", 0)
    axes = x.shape[2:] if x.ndim > 3 else (channels,)
    x = wide(x.reshape(*x.shape[:2], -1) if last else x.swapaxes(1, 2))[..., start : start + channels]
    length = x.shape[1]
    if state is None:
        state = np.zeros((batch, history, channels))
    else:
        state = state[-1] if window else state
        state = state.reshape(batch, history, channels) if state_last else state.swapaxes(1, 2)
    samples = np.concatenate([wide(state), x], 1)

    def arrange(rows, channels_last):
        return rows.reshape(*rows.shape[:2], *axes) if channels_last else rows.swapaxes(1, 2)

    states = [arrange(samples[:, t : t + history], state_last) for t in range(length + 1)]
    updates = np.stack([first_rows(rows, length, attributes.get("state_update_capacity", 0)) for rows in x])
    return (
        arrange(convolve(samples, length, weight, bias, attributes), last),
        window_of(states, window),
        updates,
    )


def varlen_causal_conv(*inputs, **attributes):
    x, weight, starts, bias, state, counts, deltas, mask = (*inputs, *[None] * 3)[:8]
    capacity = attributes.get("state_update_capacity", 0)
    output, present, updates = np.zeros(x.shape), wide(state), []
    for b, span in enumerate(itertools.starmap(slice, itertools.pairwise(starts))):
        samples, length = np.concatenate([state[b].T, x[span]]), len(x[span])
        if deltas is None:
            output[span] = convolve(wide(samples), length, weight, bias, attributes)
        else:  # in the tensors' own type, since the contract rounds every step
            taps = deltas[span, attributes.get("delta_offset", 0) :].repeat(
                attributes.get("group_size", 1), 2
            )
            previous = (weight[:, 0, 0] + taps[:, 1]) * samples[:-1] * mask[span]
            output[span] = (weight[:, 0, 1] + taps[:, 0]) * samples[1:] + previous
        present[b] = samples[length:].T
        updates.append(first_rows(wide(x[span]), counts[b] if capacity else 0, capacity))
    return output, present, np.stack(updates)
