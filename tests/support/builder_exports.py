"""Makes the folders that SPILLWAY_TEST_EXPORTS names, with onnxruntime-genai's own builder.

    cd tests && python -m support.builder_exports FOLDER

It needs no GPU. Beside each export it stores the logits that transformers gives for a few tokens.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from support.tiny_models import random_tokens, save_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def build(source, folder, model, tokens, *options):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    arguments = ["-i", source, "-o", folder, "-c", folder / "cache", "-p", "int4", "-e", "cuda"]
    subprocess.run([*builder, *arguments, "--extra_options", "exclude_embeds=false", *options], check=True)
    settings = folder / "tokenizer_config.json"  # onnxruntime-genai knows the published model's class only
    settings.write_text(settings.read_text().replace("Qwen3_5Tokenizer", "Qwen2Tokenizer"))
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0].numpy()
    np.savez_compressed(folder / "reference.npz", tokens=tokens, logits=logits.astype(np.float16))


def on_the_int4_grid(model):
    """Rounds the weights as the builder will, so that transformers computes with the same ones."""
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.ndim > 1 and weight.shape[-1] % 32 == 0 and "bias" not in name:
            blocks = weight.unflatten(-1, (-1, 32))
            step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
            blocks.copy_((blocks / step).round().clamp(-8, 7) * step)
    return model


def save_gpt_oss(folder):
    """The builder needs experts in MXFP4, and YaRN's ramp spelled out to start after the first frequency."""
    config = save_model(folder, "gpt-oss").config
    config.rope_parameters |= {"beta_fast": 8.0, "beta_slow": 1.0}
    model = on_the_int4_grid(transformers.AutoModelForCausalLM.from_pretrained(folder, config=config))
    for file in folder.glob("model*"):
        file.unlink()
    tensors, values = model.state_dict(), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = tensors[name].mT
        codes = torch.randint(16, weight.shape, dtype=torch.uint8).unflatten(-1, (-1, 32))
        exponents = torch.randint(-7, -5, codes.shape[:-1])
        weight.copy_((torch.cat([values, -values])[codes.long()] * 2.0 ** exponents[..., None]).flatten(-2))
        tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = (exponents + 127).byte()
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return model


def save_qwen(folder):
    """The builder knows this family only with its vision tower."""
    text = on_the_int4_grid(save_model(folder, "qwen35moe"))
    for file in folder.glob("model*"):
        file.unlink()
    text.config.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32, "out_hidden_size": 256}
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=tower)
    whole = transformers.Qwen3_5MoeForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    return text


def save_smollm2(folder):
    model = on_the_int4_grid(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return model


def main(root):
    for name, save, options in (
        ("gpt-oss", save_gpt_oss, ["moe_quant_type=mxfp4"]),
        ("qwen35moe", save_qwen, []),
        ("smollm2", save_smollm2, ["shared_embeddings=true"]),
    ):
        with tempfile.TemporaryDirectory() as source:
            build(source, root / name, save(Path(source)), random_tokens(40), *options)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
