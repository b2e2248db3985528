"""Which kernels run: the verbose log, the tactic cache, and the CUDA provider's switches."""

import re

import pytest

from quantized.test_formats import CASES
from support import driver
from support.harness import DEVICES, F16, F32, run
from support.instruction_sets import IN_USE
from support.packed_cases import FLOAT_ACTIVATIONS, MatMul, MoE
from support.planar_cases import NBits

CACHE = "ep.cuda.gemm_tactic_cache_"
VERBOSE, INFO = 0, 1


def variants(case, rows, capfd):
    feeds = case.feeds(rows)
    capfd.readouterr()
    run(case.session, feeds)
    return set(re.search(r"'the_node'.* ran ([\w ]+)", capfd.readouterr().err)[1].split())


@pytest.mark.parametrize("device", DEVICES)
def test_every_format_takes_the_fast_kernels(device, capfd):
    for name in (name for name in CASES if not name.startswith("Gather")):
        case = CASES[name](F16).open(device, severity=VERBOSE)
        one = variants(case, 1, capfd)
        if device == "gpu":
            # A consumer card has so few multiprocessors that the down product may take `shared_inputs`.
            down = {"shared_inputs"} if "MoE" in name and driver.has_little_shared_memory() else set()
            assert one - down == {"narrow" if re.match(r"MatMulPacked-B?F\d\d", name) else "few_rows"}, name
            assert variants(case, 600, capfd) in ({"warpgroups"}, {"many_rows"}), name
        else:
            floats = re.search(r"F32|F16|F8_|fp8|^MoE$", name)
            assert one - {IN_USE} == {"floats" if floats else "int16"}, name


def test_float_activations_show_in_the_log(capfd):
    case = MoE().open("cpu", FLOAT_ACTIVATIONS, severity=VERBOSE)
    assert "floats" in variants(case, 1, capfd)


def files(folder):
    return sorted(folder.rglob("*.tactics"))


def measures(case, config, capfd, model=None):
    capfd.readouterr()
    case.open("gpu", config, model, severity=INFO)
    return capfd.readouterr().err.count("measured the tactics")


@pytest.mark.gpu
def test_tactics_are_measured_once_and_kept(tmp_path, capfd):
    config = {CACHE + "dir": tmp_path / "my tactics"}
    cases = [MatMul("Q4_K", n=300, k=2560), NBits(n=200, k=1500, zeros="packed")]
    for case in cases:
        assert measures(case, {}, capfd) == 0
        assert measures(case, config, capfd) == 1
        for rows in [1, 2, 5, 9, 40, 200, 300]:
            case.check(case.feeds(rows))
    assert [measures(case, config, capfd) for case in cases] == [0, 0]
    assert measures(cases[0], config | {CACHE + "mode": "save"}, capfd) == 1
    (file,) = files(tmp_path)
    saved = file.read_bytes()
    assert measures(MatMul("Q8_0"), config | {CACHE + "mode": "load"}, capfd) == 1
    assert file.read_bytes() == saved
    assert measures(cases[1], config, capfd) == 0


@pytest.mark.gpu
def test_layers_of_one_shape_share_tactics(tmp_path, capfd):
    case = MatMul("Q4_0", n=352)
    model = case.model()
    first, second = model.graph.node[0], model.graph.node.add()
    second.CopyFrom(first)
    first.name = first.output[0] = second.input[0] = "between"
    assert measures(case, {CACHE + "prefix": tmp_path / "two"}, capfd, model) == 1
    assert [file.name.split(".")[0] for file in files(tmp_path)] == ["two"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_every_stored_tactic_is_followed_and_right(dtype, tmp_path, capfd):
    case, config = MatMul("Q6_K", dtype, k=4864), {CACHE + "dir": tmp_path}
    case.open("gpu", config)
    (file,) = files(tmp_path)
    *header, entry, end = file.read_text().splitlines()
    for tactic in ["2 0 0", *(f"1 {warps} {stages}" for warps in (1, 2, 7, 16) for stages in (1, 2, 3))]:
        file.write_text("\n".join([*header, entry.split()[0], *[tactic] * 9, end]))
        case.open("gpu", config, severity=VERBOSE)
        assert ("few_rows" in variants(case, 100, capfd)) == (tactic != "2 0 0")
        for rows in [9, 100] + [1, 3] * (tactic != "2 0 0"):
            case.check(case.feeds(rows))


@pytest.mark.gpu
def test_damaged_cache_beside_the_model_is_set_aside(tmp_path, capfd):
    case, path = MatMul(), tmp_path / "model.onnx"
    path.write_bytes(case.model().SerializeToString())
    case.open("gpu", {CACHE + "to_model": 1}, path)
    (file,) = files(tmp_path)
    file.write_text("damaged")
    case.open("gpu", {CACHE + "to_model": 1}, path).check(case.feeds(1))
    assert f"{file} is not used" in capfd.readouterr().err
    assert file.read_text().endswith("end\n")
    assert file.with_name(file.name + ".bad").read_text() == "damaged"


@pytest.mark.gpu
def test_variables_turn_the_cache_on_and_determinism_off(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("ORT_CUDA_GEMM_TACTIC_CACHE_DIR", str(tmp_path / "variable"))
    assert measures(MatMul(), {"ep.spillway.deterministic": 1}, capfd) == 0
    MatMul().open("gpu", {CACHE + "dir": tmp_path / "entry"})
    assert [file.parent.name for file in files(tmp_path)] == ["entry"]
    MatMul().open("gpu")
    assert [file.parent.name for file in files(tmp_path)] == ["entry", "variable"]


def test_forced_determinism_is_ours(monkeypatch):
    monkeypatch.setenv("ORT_FORCE_DETERMINISTIC_MOE", "1")
    with pytest.raises(Exception, match="deterministic rules out"):
        MoE().open("cpu", {"session.moe.offload.cpu_execution": "enabled"})


@pytest.mark.parametrize(
    "name", ["ORT_MATMUL4BITS_M1_EXPERIMENT", "ORT_ENABLE_FP8_FUSED", "ORT_DISABLE_MOE_SHARED_TACTIC_CACHE"]
)
def test_other_switches_are_logged(name, capfd, monkeypatch):
    monkeypatch.setenv(name, "1")
    MatMul().open("cpu")
    assert f"{name} has no effect" in capfd.readouterr().err


def test_cpu_device_keeps_no_tactics(tmp_path, capfd):
    MatMul().open("cpu", {CACHE + "dir": tmp_path})
    assert f"{CACHE}dir has no effect on the CPU device" in capfd.readouterr().err
    assert not files(tmp_path)
