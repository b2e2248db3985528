"""Our drafters' logits against those of llama.cpp's, on the same files."""

import ctypes

import numpy as np
import pytest

from support.drafters import DFlash, predicting, watch_drafts, with_prediction_block
from support.engine import open_model, tokens_of
from support.harness import assert_close
from support.tiny_models import VOCABULARY, random_tokens, tiny

pytestmark = [pytest.mark.llama_cpp, pytest.mark.usefixtures("every_length")]

PROMPT = random_tokens(41, seed=3)


class Context:
    """Through llama.cpp's C API, with a KV cache in FP32. A drafter's context has the model's as `other`."""

    def __init__(self, path, other=None, predicts=False):
        self.api = api = pytest.importorskip("llama_cpp")
        api.llama_backend_init()
        loading, running = api.llama_model_default_params(), api.llama_context_default_params()
        loading.load_mtp = True
        running.n_ctx, running.type_k, running.type_v, running.flash_attn_type = 256, 0, 0, 0
        running.n_threads = running.n_threads_batch = 1
        running.ctx_type, running.ctx_other = int(predicts), other and other.context
        model = api.llama_model_load_from_file(bytes(path), loading)
        self.context, self.length = api.llama_init_from_model(model, running), 0
        self.hidden_width = api.llama_model_n_embd_out(model)

    def run(self, tokens=None, rows=None):
        """Tokens, rows in their place, or both."""
        api, batch = self.api, self.api.llama_batch_ext_init(self.context)
        rows = None if rows is None else np.ascontiguousarray(rows, np.float32)
        for index in range(len(tokens or rows)):
            if rows is not None:
                row = api.llama_embd(
                    rows[index].ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, rows.shape[1]
                )
            if tokens:
                api.llama_batch_ext_add_token(batch, 0, tokens[index])
                assert rows is None or api.llama_batch_ext_set_embd_state(batch, index, row)
                api.llama_batch_ext_set_output_logits(batch, index, True)
            else:
                assert api.llama_batch_ext_add_embd(batch, 0, row) == index
            api.llama_batch_ext_set_pos(batch, index, (ctypes.c_int32 * 4)(*[self.length] * 4))
            self.length += 1
        assert api.llama_process(self.context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        api.llama_batch_ext_free(batch)

    def read(self, what, shape, *arguments):
        return np.ctypeslib.as_array(
            getattr(self.api, f"llama_get_{what}")(self.context, *arguments), shape
        ).copy()


def first_draft(path, monkeypatch, **settings):
    drafts = watch_drafts(monkeypatch)
    tokens_of(open_model(path, "cpu", **settings), PROMPT, 12)
    assert len(drafts[0].guesses) == 7
    return drafts[0]


@pytest.mark.parametrize(
    "name", ["qwen35", "qwen35moe", "qwen3next", "qwen4exp", "glm4moe", "deepseek3", "deepseek4", "glm5"]
)
def test_multi_token_prediction(name, monkeypatch):
    path = with_prediction_block(name) if name in ("deepseek4", "glm5") else predicting(name).gguf
    model, ours = Context(path), first_draft(path, monkeypatch)
    drafter, width = Context(path, model, predicts=True), model.hidden_width
    for each in (model, drafter):
        each.api.llama_set_embeddings_nextn(each.context, True, False)
    model.run(PROMPT)
    previous = np.vstack([np.zeros(width), model.read("embeddings_nextn", (len(PROMPT), width))])
    tokens, theirs = ours.text, []
    for guess in ours.guesses:
        drafter.run(tokens, previous)
        theirs.append(drafter.read("logits", (len(tokens), VOCABULARY))[-1])
        tokens, previous = [guess], drafter.read("embeddings_nextn", (len(tokens), width))[-1:]
    assert_close(ours.logits, np.array(theirs), 1e-3)


@pytest.mark.parametrize("second", [False, True])
@pytest.mark.parametrize("name", ["qwen35moe", "qwen4exp"])
def test_dflash(name, second, tmp_path, monkeypatch):
    path = DFlash(name, second).save(tmp_path / "dflash.gguf")
    model, ours = Context(tiny(name).gguf), first_draft(tiny(name).gguf, monkeypatch, draft=path)
    drafter = Context(path, model)
    for layer in DFlash.TARGET_LAYERS:
        model.api.llama_set_embeddings_layer_inp(model.context, layer, True)
    model.run(PROMPT)
    shape = len(PROMPT), DFlash.WIDTH
    drafter.run(rows=np.hstack([model.read("embeddings_layer_inp", shape, n) for n in DFlash.TARGET_LAYERS]))
    drafter.run([ours.text[-1], *[DFlash.MASK] * 7])
    assert_close(ours.logits, drafter.read("logits", (8, VOCABULARY))[1:], 1e-3)
