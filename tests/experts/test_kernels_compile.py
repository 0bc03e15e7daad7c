"""The kernels compile for GPUs that need not be here, with the arguments that a launch passes."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from flowroute import FlowError
from flowroute.experts.weights import Weights

triton = pytest.importorskip("triton")
launch = pytest.importorskip("flowroute.experts.cuda.launch")
pytestmark = pytest.mark.skipif(launch.programs.INTERPRETED, reason="TRITON_INTERPRET is set")

KIB_SHARED = {80: 163, 86: 99, 90: 227}  # the most that one program may ask for
LARGE = (32768, 2048, 768, 128, 8)  # rows, dim, hidden, experts, k
FINE = (24576, 1536, 256, 128, 8)
ODD = (37, 67, 5, 3, 3)
PROGRAMS = {"project", "through_activation", "outer", "combine"}


@pytest.fixture
def compiled(monkeypatch):
    """Gives the kernels of a forward and a backward pass, compiled and never launched."""

    def compile_for(arch, dtype, sizes, activation="silu", gated=True, unusual=False):
        target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
        driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{arch}",  # Triton keeps a cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
        kernels = []

        def compile_only(program, grid, *arguments, **options):
            assert grid[0] < 2**31
            assert all(size < 2**16 for size in grid[1:])
            kernels.append(program.warmup(*arguments, grid=grid, **options))

        jit = sys.modules["triton.runtime.jit"]
        monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
        monkeypatch.setattr(launch.tiles, "is_hopper", lambda device: arch == 90)
        monkeypatch.setattr(launch.tiles, "shared_memory", lambda device: KIB_SHARED[arch] * 1024)
        monkeypatch.setattr(launch, "_launch", compile_only)
        both_passes(dtype, sizes, activation, gated, unusual)
        assert {kernel.name for kernel in kernels} >= PROGRAMS
        assert max(kernel.metadata.shared for kernel in kernels) <= KIB_SHARED[arch] * 1024
        return kernels

    return compile_for


def both_passes(dtype, sizes, activation, gated, unusual):
    """On the meta device. Unusual experts have biases, and their stacks are transposed."""
    rows, dim, hidden, n, k = sizes
    width = hidden * (2 if gated else 1)
    with torch.device("meta"):
        x, weight = torch.empty(rows, dim, dtype=dtype), torch.empty(rows * k)
        weights = Weights(x.new_empty(n, width, dim), x.new_empty(n, dim, hidden))
        if unusual:
            up, down = x.new_empty(n, dim, width).mT, x.new_empty(n, hidden, dim).mT
            weights = Weights(up, down, x.new_empty(n, width), x.new_empty(n, dim))
        slots, ends = torch.empty(rows * k, dtype=torch.int64), torch.empty(n, dtype=torch.int32)
    given = (x, weight, weights, slots, slots, ends)
    out, pre = launch.forward(*given, k, activation, gated)
    launch.backward(out, *given, pre, k, activation, gated, [True] * 6)


def products(kernels):
    return [kernel for kernel in kernels if kernel.name in ("project", "outer")]


def dump(kernel, option, folder):
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, option, folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("arch", [80, 90])
def test_large_layers_use_tensor_cores_and_wide_copies_and_spill_nothing(compiled, tmp_path, arch):
    kernels = compiled(arch, torch.bfloat16, LARGE)
    for kernel in kernels:
        assert " STACK:0 " in dump(kernel, "-res-usage", tmp_path), kernel.name
        assert "st.global.v4" in kernel.asm["ptx"], kernel.name
        assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"]), kernel.name
    for kernel in products(kernels):
        assert ("wgmma.mma_async" if arch == 90 else "mma.sync") in kernel.asm["ptx"]
        assert "cp.async.cg" in kernel.asm["ptx"]  # 16 bytes at a time
        assert not re.search(r"ld\.global\S*\.(v4|b16)", kernel.asm["ptx"])  # none bypasses them


def test_on_hopper_a_product_starts_before_the_last_has_finished(compiled, tmp_path):
    for kernel in products(compiled(90, torch.bfloat16, LARGE)):
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in dump(kernel, "-sass", tmp_path), kernel.name


def test_a_width_whose_loads_are_not_pipelined_gets_fewer_stages(compiled):
    def stages(sizes):
        kernels = compiled(90, torch.bfloat16, sizes)
        return [kernel.metadata.num_stages for kernel in kernels if kernel.name == "outer"]

    assert stages(LARGE) == [7, 7]
    assert 6 in stages((32768, 1000, 768, 8, 2))  # with 7, it would take 240 KiB


def test_a_gpu_with_too_little_shared_memory_is_refused(compiled, monkeypatch):
    monkeypatch.setitem(KIB_SHARED, 80, 1)
    with pytest.raises(FlowError, match='more shared memory than .* Use backend="torch"'):
        compiled(80, torch.bfloat16, ODD, "relu", gated=False, unusual=True)


def test_only_tile_numbers_are_multiplied_in_32_bits(compiled):
    for kernel in compiled(90, torch.bfloat16, FINE, "gelu", unusual=True):
        narrow = re.findall(r"arith\.muli (.*) : (\S*i32\S*)", kernel.asm["ttir"])
        assert narrow or kernel.name == "through_activation"
        for operands, kind in narrow:
            factor = re.search(r"%c(\d+)_i32", operands)
            assert kind == "i32"
            assert int(factor[1]) <= 512, (kernel.name, operands)


@pytest.mark.parametrize(
    ("arch", "dtype", "sizes", "activation", "gated"),
    [
        (86, torch.float16, FINE, "gelu_tanh", True),
        (80, torch.bfloat16, ODD, "relu", False),
        (90, torch.float16, (1, 1, 1, 1, 1), "silu", True),  # Triton makes a constant of each 1
    ],
    ids=str,
)
def test_other_types_and_odd_sizes_compile(compiled, arch, dtype, sizes, activation, gated):
    kernels = compiled(arch, dtype, sizes, activation, gated, unusual=True)
    assert all(kernel.asm["cubin"] for kernel in kernels)


@pytest.mark.parametrize(("arch", "precision"), [(80, "ieee"), (90, "tf32")])
def test_float32_uses_tf32_only_where_torch_allows_it(compiled, request, arch, precision):
    matmul, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = precision
    for kernel in products(compiled(arch, torch.float32, FINE)):
        assert (".tf32" in kernel.asm["ptx"]) == (precision == "tf32")
