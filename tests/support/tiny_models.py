"""Small random models and tokenizers, made with no download, and ways to alter GGUF files."""

import functools
import json
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType, GGUFReader
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from onnxruntime_ep_spillway._opening import convert
from onnxruntime_ep_spillway.sources.convert import start_gguf

EXPORTS = os.environ.get("SPILLWAY_TEST_EXPORTS", "").split(os.pathsep)  # folders from builder_exports.py
VOCABULARY, CONTEXT = 601, 512
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}{{ eos_token }}\n{% endfor %}<|im_start|>assistant\n"
)
TEXT = (
    "A spillway carries the water that the dam can't hold, and it's built for the flood of 1954.\n"
    "  When the river rises by 12.75 metres, WE'LL open gateNumber 3 (or 10234) at once!\r\n\n"
    "Der Überlauf führt das Wasser ab; le déversoir évacue l'eau. 溢洪道 🙂\tx += y/2\n"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-2,  # large enough to matter
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 4}
_GRANITE = {
    "embedding_multiplier": 1.25,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.09,
    "logits_scaling": 6.0,
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "head_dim": 128}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
_HYBRID_EXPERTS = _HYBRID | {
    "num_experts": 16,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_FLASH_NEXT = {
    "hc_lowrank": 64,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 10,  # with few, many entries would tie at a score of zero
    "indexer_kv_heads": 1,
    "indexer_head_dim": 64,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 300,
    "split_ngram_parts": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.25},
}
_GLM = {
    "num_hidden_layers": 3,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "head_dim": 128,
}
_GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 9,
    "head_dim": 64,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": False,
}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4, "moe_intermediate_size": 64}
_LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,  # which transformers gives the latents' norms, whatever the others have
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "q_lora_rank": 96,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
_DEEPSEEK4 = {
    "num_hidden_layers": 4,
    "layer_types": [
        "sliding_attention",
        *["compressed_sparse_attention", "heavily_compressed_attention"] * 2,
    ][:4],
    "num_hash_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 9,
    "index_n_heads": 10,
    "index_head_dim": 64,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "intermediate_size": 64,
    "swiglu_limit": 1.5,
    "num_nextn_predict_layers": 0,
}
_GLM5 = _LATENT | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 0,
    "linear_num_heads": 4,
    "linear_head_dim": 128,
    "index_n_heads": 10,
    "index_head_dim": 64,
    "index_topk": 32,
    "index_kpool": 4,
    "swiglu_limit": 1.5,
    "routed_scaling_factor": 0.9,
    "pad_token_id": None,
}
_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "projection_intermediate_size": 32,
    "num_heads": 2,
}
_NEMOTRON = {
    "layer_norm_epsilon": 1e-2,
    "head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "mamba_num_heads": 8,
    "n_groups": 2,
}
_GRANITE_HYBRID = _GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 64,
    "mamba_n_heads": 8,
    "mamba_d_state": 128,
}


# Under a sharp router, an expert that rounding swaps for the next one has little weight.
_GAINS = {"embed": 12, "router.": 2.5, "gate.": 2.5, "experts.down": 0.4}
# Rounding also swaps the last entry that an indexer selects, and these families' attention has no gate.
_OWN_GAINS = {
    "glm5": {"o_proj": 0.3, "experts.down": 0.2},
    "deepseek4": {"o_b_proj": 0.25, "experts.down": 0.2},
}
# A sigmoid router is never sharp. With these seeds, no choice for `random_tokens(60)` is so close that FP16's
# rounding could swap it.
_SEEDS = {
    "minimax-m2": 29,
    "glm4moe": 24,
    "glm4moe-plain": 46,
    "deepseek3": 10,
    "glm4-flash": 10,
    "nemotron": 19,
    "nemotron-latent": 1,
}


def _rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, "factor": 4.0, **values}}


MODELS = {
    "granitemoe": ("granitemoe", _EXPERTS | _GRANITE | {"tie_word_embeddings": True}),
    "granitemoe-shared": ("granitemoeshared", _EXPERTS | _GRANITE | {"shared_intermediate_size": 64}),
    "granite": ("granite", _GRANITE),
    "llama": ("llama", {}),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen3": ("qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3moe-unnormalized": ("qwen3_moe", _QWEN_EXPERTS | {"norm_topk_prob": False}),
    "qwen2moe": ("qwen2_moe", _QWEN_EXPERTS | {"head_dim": 64, "shared_expert_intermediate_size": 256}),
    "qwen3next": ("qwen3_next", _HYBRID_EXPERTS),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _HYBRID_EXPERTS | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    ),
    "qwen35": ("qwen3_5_text", _HYBRID | {"linear_num_value_heads": 2, "tie_word_embeddings": True}),
    "qwen4exp": ("qwen4_exp_text", _HYBRID_EXPERTS | _FLASH_NEXT),
    "olmoe": ("olmoe", {"num_experts": 8, "num_experts_per_tok": 4, "num_key_value_heads": 4}),
    "gpt-oss": (
        "gpt_oss",
        _EXPERTS
        | {"sliding_window": 9}
        | _rope("yarn", original_max_position_embeddings=128, truncate=False),
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "minimax-m2": ("minimax_m2", _EXPERTS | {"head_dim": 128, "rotary_dim": 64}),
    "glm4moe": (
        "glm4_moe",
        _GLM | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 1.5},
    ),
    "glm4moe-plain": (
        "glm4_moe",
        _GLM | {"norm_topk_prob": False, "n_shared_experts": 2, "first_k_dense_replace": 0},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA
        | _GEMMA_EXPERTS
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 20.0},
    ),
    "gemma4-dense": ("gemma4_text", _GEMMA),
    "deepseek3": (
        "deepseek_v3",
        _LATENT
        | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
        | _rope("yarn", original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0),
    ),
    "deepseek2-lite": (
        "deepseek_v2",
        _LATENT
        | {"q_lora_rank": None, "first_k_dense_replace": 1}
        | _rope("yarn", original_max_position_embeddings=128, mscale=0.707, mscale_all_dim=0.707),
    ),
    "glm4-flash": (  # its latent has the published size
        "glm4_moe_lite",
        _LATENT
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 96, "v_head_dim": 64}
        | {"routed_scaling_factor": 0.9},
    ),
    "deepseek4": ("deepseek_v4", _DEEPSEEK4 | _rope("yarn", original_max_position_embeddings=128)),
    "glm5": ("glm5_next", _GLM5),
    "nemotron": (
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "ME*EM", "num_hidden_layers": 5, "routed_scaling_factor": 0.6},
    ),
    "nemotron-latent": (
        "nemotron_h",
        _NEMOTRON
        | {"hybrid_override_pattern": "EM*E", "num_hidden_layers": 4, "moe_latent_size": 96, "n_group": 2}
        | {"mamba_head_dim": 20, "ssm_state_size": 36, "conv_kernel": 3},
    ),
    "granitehybrid": ("granitemoehybrid", _GRANITE_HYBRID | _EXPERTS | {"tie_word_embeddings": True}),
    "granitehybrid-dense": (
        "granitemoehybrid",
        _GRANITE_HYBRID
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "mistral-window": ("mistral", {"sliding_window": 9}),
    "rope-linear": ("llama", _rope("linear")),
    "rope-yarn": ("qwen3", _rope("yarn", original_max_position_embeddings=128)),
    "rope-llama3": (
        "llama",
        _rope("llama3", original_max_position_embeddings=64, low_freq_factor=1.0, high_freq_factor=4.0),
    ),
}

# As the families' own tokenizer.json files spell them.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TOKENIZERS = ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "sentencepiece"]


def _train_sentencepiece():
    trial = tokenizers.Tokenizer(models.BPE())
    trial.pre_tokenizer = pre_tokenizers.Metaspace()
    trial.train_from_iterator(TEXT.splitlines()[:2], trainers.BpeTrainer(vocab_size=200, show_progress=False))
    trained = json.loads(trial.to_str())["model"]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *trained["vocab"]]
    merges = [tuple(pair) for pair in trained["merges"]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def _train_byte_level(kind):
    tokenizer = tokenizers.Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    steps = [pre_tokenizers.Digits(individual_digits=True)] if kind == "smollm" else []
    if digits := {"llama-bpe": r"\p{N}{1,3}", "qwen2": r"\p{N}", "qwen35": r"\p{N}"}.get(kind):
        pattern = _SPLIT.replace("DIGITS", digits)
        if kind == "qwen35":  # marks count as letters
            pattern = pattern.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if kind in ("qwen2", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIALS, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


def save_tokenizer(folder, kind="gpt-2"):
    tokenizer = _train_sentencepiece() if kind == "sentencepiece" else _train_byte_level(kind)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if kind in ("llama-bpe", "sentencepiece"):
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def save_model(folder, name):
    """Every parameter is random, norms and biases too, and every branch weighs in the logits."""
    import torch
    import transformers

    kind, settings = MODELS[name]
    torch.manual_seed(_SEEDS.get(name, 0))
    if kind == "glm5_next":  # which has no class for text alone
        config = transformers.AutoConfig.for_model(
            kind, text_config=_COMMON | settings, vision_config=_VISION
        )
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    else:
        config = transformers.AutoConfig.for_model(kind, **_COMMON | settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for key, values in model.named_parameters():
            if key.endswith("A_log"):
                values.copy_(torch.linspace(-5, 0, len(values)))  # from long memories to short ones
            elif kind == "gemma4_text" and "embed" in key:
                values.normal_(0, 1 / values.shape[-1] ** 0.5)  # it scales them up
            elif kind == "gemma4_text" and "q_norm" in key:
                values.normal_(0.125, 0.025)  # its scores have no scale of their own
            elif key.endswith("scale"):
                values.normal_(16 if "router.scale" in key else 1, 0.2)
            elif values.ndim == 1 or key.endswith("_bias"):
                around_zero = "linear_num_key_heads" in settings and "linear_attn" not in key
                values.normal_(int("norm" in key and not around_zero), 2 if "sinks" in key else 0.2)
            else:
                gains = _GAINS | _OWN_GAINS.get(name, {})
                gain = next((gain for part, gain in gains.items() if part in key), 1)
                by_columns = kind == "gpt_oss" and values.ndim == 3
                values.normal_(0, gain / values.shape[-2 if by_columns else -1] ** 0.5)
        for key, values in model.named_buffers():
            if key.endswith("e_score_correction_bias"):
                values.normal_(0, 0.2)
            elif key.endswith("layer_scalar"):
                values.uniform_(0.5, 0.9)
            elif key.endswith("tid2eid"):
                values.copy_(torch.rand(VOCABULARY, config.n_routed_experts).topk(values.shape[1]).indices)
    model.save_pretrained(folder, max_shard_size="2MB")
    save_tokenizer(folder)
    return model


class Tiny:
    """A model as transformers holds it, as a safetensors folder, and as a GGUF file in F32."""

    def __init__(self, root, name):
        self.folder, self.gguf = root / name, root / f"{name}.gguf"
        self.reference = save_model(self.folder, name)
        convert(self.folder, self.gguf, "F32")

    def expected(self, tokens):
        import torch

        with torch.no_grad():
            return self.reference(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@functools.cache
def _root():
    return tempfile.TemporaryDirectory(prefix="spillway-tests-")


@functools.cache
def tiny(name):
    """Made once a process; tests alter only copies."""
    return Tiny(Path(_root().name), name)


def random_tokens(count, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(0, vocabulary, count).tolist()


def teacher_forced(model, tokens, prompt):
    """Logits at every position: one prefill of `prompt` tokens, then decode steps."""
    prefill = model.logits(tokens[:prompt], prompt)
    return np.concatenate([prefill, *(model.logits(tokens[: end + 1]) for end in range(prompt, len(tokens)))])


def load_gguf(path):
    """Metadata, and tensors as (type, shape, data), through the `gguf` package's own reader."""
    reader = GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    tensors = {
        t.name: (t.tensor_type, tuple(map(int, t.shape[::-1])), np.array(t.data)) for t in reader.tensors
    }
    return metadata, tensors


def as_published(name):
    """Like `load_gguf` of a tiny model, with the first keys as llama.cpp's converter writes them."""
    metadata, tensors = load_gguf(tiny(name).gguf)
    architecture = metadata["general.architecture"]
    first = {"general.architecture": architecture, "general.type": "model", "general.name": name}
    return first | {f"{architecture}.block_count": None} | metadata, tensors


def as_tensor(values):
    return GGMLQuantizationType.F32, values.shape, np.ascontiguousarray(values, np.float32)


def save_gguf(path, metadata, tensors):
    """An entry of None is left out."""
    metadata, tensors = ({k: v for k, v in part.items() if v is not None} for part in (metadata, tensors))
    writer = start_gguf(path, metadata, {name: entry[:2] for name, entry in tensors.items()})
    for _, _, data in tensors.values():
        writer.write_tensor_data(data)
    writer.close()
    return path


def save_packed(path, metadata, tensors, packed):
    """`packed` has more tensors as (type's id, shape, bytes), in types that the `gguf` package may lack."""
    as_bytes = {name: (GGMLQuantizationType.I8, data.shape, data) for name, (_, _, data) in packed.items()}
    file = bytearray(save_gguf(path, metadata, tensors | as_bytes).read_bytes())
    for name, (kind, shape, _) in packed.items():
        start = struct.pack("<Q", len(name)) + name.encode()
        struct.pack_into(
            f"<I{len(shape)}QI", file, file.index(start) + len(start), len(shape), *shape[::-1], kind
        )
    path.write_bytes(file)
    return path


def llama_cpp_logits(path, tokens):
    """With a KV cache in FP32."""
    llama_cpp = pytest.importorskip("llama_cpp")
    model = llama_cpp.Llama(
        str(path),
        n_ctx=256,
        n_threads=1,
        n_threads_batch=1,
        logits_all=True,
        type_k=0,
        type_v=0,
        verbose=False,
    )
    model.eval(tokens)
    return np.array(model.scores[: len(tokens)])


COMMAND = [sys.executable, "-c", "from onnxruntime_ep_spillway.cli import main; main()"]


def spillway_command(*arguments, stdin="", **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | environment,
        timeout=500,
    )
