"""Which file of a folder is the model, under the names that publishers give."""

import pytest

from onnxruntime_ep_spillway import SpillwayError
from onnxruntime_ep_spillway.sources.locate import locate


def folder_of(tmp_path, names):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize("quant", ["", ":q8_0"])
@pytest.mark.parametrize(
    "companion",
    [
        "._X-Q8_0.gguf",
        ".cache/X-Q8_0.gguf",
        "dflash-X-Q8_0.gguf",
        "dspark-X-Q8_0.gguf",
        "eagle3-X-Q8_0.gguf",
        "X-EAGLE3-Q8_0.gguf",
        "X-DFlash-q8_0.gguf",
        "mtp-X-Q8_0.gguf",
        "X-mtp-Q8_0.gguf",
        "MTP/X-Q8_0-MTP.gguf",
        "mmproj-Q8_0.gguf",
        "X.mmproj-Q8_0.gguf",
        "imatrix_unsloth.gguf",
        "imatrix-X-Q8_0.gguf",
        "X-imatrix.gguf",
        "X.imatrix.gguf",
        "X-BF16-imatrix.gguf",
        "X-LoRA-Q8_0.gguf",
        "X-tuned-F16-LoRA.gguf",
        "lora-Q8_0.gguf",
        "ggml-vocab-x.gguf",
        "X-vocab.gguf",
    ],
)
def test_a_companion_is_passed_over_unless_it_is_named(companion, quant, tmp_path):
    folder = folder_of(tmp_path, f"X-Q8_0.gguf {companion}")
    assert locate(f"{folder}{quant}").path == folder / "X-Q8_0.gguf"
    if not companion.startswith("."):
        assert locate(f"{folder}:{companion}").path == folder / companion


@pytest.mark.parametrize(
    ("quant", "names"),  # the first name is the answer
    [
        ("Q4_K_M", "X-Q4_K_M.gguf X-UD-Q4_K_M.gguf"),
        ("ud-q4_k_m", "X-UD-Q4_K_M.gguf X-Q4_K_M.gguf"),
        ("Q4_K_XL", "X-UD-Q4_K_XL.gguf X-Q4_K_M.gguf"),
        ("Q4_K_M", "Q4_K_M/X-Q4_K_M-00001-of-00001.gguf UD-Q4_K_M/X-UD-Q4_K_M-00001-of-00001.gguf"),
        ("Q4_K_M", "X.Q4_K_M.gguf X.i1-Q4_K_M.gguf"),
        ("Q4_K_M", "X.i1-Q4_K_M.gguf X.i1-IQ4_XS.gguf X.imatrix.gguf"),
        ("i1-Q4_K_M", "X.i1-Q4_K_M.gguf X.Q4_K_M.gguf"),
        ("Q4_0", "Org_X-Q4_0.gguf Org_X-Q4_0_4_4.gguf Org_X-IQ4_0.gguf"),
        ("Compact", "X-APEX-Compact.gguf X-APEX-I-Compact.gguf"),
        ("Q4_K_M", "x-q4_k_m.gguf x-q4_k_m-00001-of-00002.gguf x-q4_k_m-00002-of-00002.gguf"),
        ("Q8_0", "X.Q8_0.gguf-00001-of-00002.gguf X.Q8_0.gguf-00002-of-00002.gguf X.Q6_K.gguf"),
        ("Q4_K_M", "Q4_K_M/model.gguf Q8_0/model.gguf"),
        ("Q8_0/model.gguf", "Q8_0/model.gguf Q4_K_M/model.gguf model.gguf"),
        ("Q4_K_M", "X-Q4_K_M-imat.gguf X-Q4_K_S-imat.gguf"),
        ("Q4_K_M", "X-Q4_K_M-imatrix.gguf X-imatrix.gguf"),
        ("F16", "X-Imatrix-F16.gguf X-Imatrix-BF16.gguf"),
        ("", "X-MTP-Q4_K_M.gguf mmproj-F16.gguf imatrix.gguf"),
        ("", "x-mtp-q4_k_m.gguf"),
        ("Q4_K_M", "X-MTP-Q4_K_M.gguf X-Q8_0.gguf"),
        ("Q4_K_M", "X-Q4_K_M.gguf X-MTP-Q4_K_M.gguf"),
        ("MTP-Q4_K_M", "X-MTP-Q4_K_M.gguf X-Q4_K_M.gguf"),
        ("Q4_K_M", "Eagle-7B-Q4_K_M.gguf X-Q8_0.gguf"),
        ("Q4_K_M", "Y-LoRA-merged-Q4_K_M.gguf X-Q8_0.gguf"),
        ("X-Q8_0", "X-Q8_0.gguf Tiny-X-Q8_0.gguf"),
        ("x-Q8_0.gguf", "x-Q8_0.gguf X-Q8_0.gguf"),
        ("X+(1).GGUF", "X+(1).GGUF X.gguf"),
        ("X-00002-of-00002.gguf", "a/X-00001-of-00002.gguf a/X-00002-of-00002.gguf Y.gguf"),
    ],
)
def test_the_file_that_is_meant(quant, names, tmp_path):
    folder = folder_of(tmp_path, names)
    assert locate(f"{folder}:{quant}".rstrip(":")).path == folder / names.split()[0]


@pytest.mark.parametrize(
    ("quant", "names", "cause"),
    [
        ("", "X-Q8_0.gguf X-UD-Q4_K_XL.gguf", "add :QUANT"),
        ("Q8_0", "X-Q8_0.gguf X-Instruct-Q8_0.gguf", "add :QUANT"),
        ("Q8_0", "X-Q8_0.gguf Y-MTP-Q8_0.gguf", "add :QUANT"),
        (
            "Q4_0",
            "X-Q8_0.gguf mtp-X-Q4_0.gguf X-mtp-Q4_0.gguf",
            "no GGUF file is Q4_0; there are X-Q8_0.gguf$",
        ),
        ("BF16", "X-BF16-tuned.Q4_K_M.gguf", "no GGUF file is BF16"),
        ("Q4_K", "X-Q4_K_M.gguf", "no GGUF file is Q4_K"),
        ("", "mmproj-F16.gguf", "holds no model.*mmproj-F16.gguf"),
        ("Q8_0", "X.Q6_K.gguf X.Q8_0.gguf.part1of2 X.Q8_0.gguf.part2of2", "part2of2 are pieces of a file"),
        ("Q8_0", "x.Q8_0.gguf-split-a x.Q8_0.gguf-split-b", "join them"),
        ("", "X-00002-of-00002.gguf", "lacks X-00001-of-00002.gguf"),
        ("", "config.json ._model.safetensors adapter_model.safetensors", "holds neither"),
    ],
)
def test_no_file_is_guessed(quant, names, cause, tmp_path):
    with pytest.raises(SpillwayError, match=cause):
        locate(f"{folder_of(tmp_path, names)}:{quant}".rstrip(":"))


def test_a_companion_does_not_stand_in_for_a_conversion(tmp_path):
    folder = folder_of(tmp_path, "config.json model.safetensors mtp-X-BF16.gguf")
    assert locate(f"{folder}:bf16").path == folder


@pytest.mark.parametrize("name", ["~nobody-at-all.gguf", "a\0b", "x" * 5000, "mod\udce8le/x"])
def test_an_odd_name_gets_a_message(name):
    with pytest.raises(SpillwayError, match=r"no such file or folder|name too long"):
        locate(name)
