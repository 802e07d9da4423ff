"""Embedding the CUDA back end. Nothing here needs a GPU.

Bazel's own build covers the toolkit on PATH and the default options. These tests take the other
end of each range, all in one build since nvcc is slow: the toolkit in CUDA12_HOME, the oldest
architecture, the switches that leave kernels out, and the macros with which PyTorch's extension
builder disables CUDA's half-precision operators.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from consumer import (
    HERE,
    LAYERS,
    ROOT,
    attempt,
    cmake_build,
    defined_symbols,
    documented_command,
    expect_ok,
    layer_files,
    needed_libraries,
    new_project,
    run,
)

TOOLKIT = Path(os.environ.get("CUDA12_HOME", "/usr/local/cuda-12"))
NO_HALF_OPERATORS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
]
WITHOUT_CUBLAS = ["attention", "dropout", "gate", "kv_cache", "normalize", "rotary", "softmax"]

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="no CUDA toolkit")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    if not (TOOLKIT / "bin/nvcc").exists():
        pytest.skip("CUDA12_HOME names no toolkit")
    assert "release 12." in run(TOOLKIT / "bin/nvcc", "--version")
    folder = tmp_path_factory.mktemp("cuda12")
    cmake_build(
        ROOT,
        folder,
        f"-DCUDAToolkit_ROOT={TOOLKIT}",
        "-DMHA_CUDA=ON",
        "-DMHA_CUDA_ARCHS=75,90a",
        f"-DMHA_CUDA_FLAGS={' '.join(NO_HALF_OPERATORS)}",
        "-DMHA_WITHOUT_BF16=ON",
        "-DMHA_MAX_TUNED_HEAD_SIZE=64",
        "-DMHA_OPENMP=OFF",
        "-DMHA_EXAMPLES=OFF",
    )
    return folder


def test_an_installed_library_brings_its_dependencies(build, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "installed")
    options = [f"-DCMAKE_PREFIX_PATH={tmp_path / 'installed'}", f"-DCUDAToolkit_ROOT={TOOLKIT}"]
    cmake_build(new_project(tmp_path / "app", "cmake"), tmp_path / "build", *options)
    expect_ok(tmp_path / "build/app")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_links_alone(layer, build, tmp_path):
    folders = {".c": build / "CMakeFiles/mha.dir", ".cu": build / "nvcc"}
    files = [Path(file) for file in layer_files(layer)]
    objects = [folders[file.suffix] / f"{file}.o" for file in files if file.suffix in folders]
    libraries = [next(TOOLKIT.rglob("libcudart_static.a"))]
    if layer not in WITHOUT_CUBLAS:
        libraries.append(next(TOOLKIT.rglob("libcublasLt.so.12")))
    run("c++", "-shared", "-Wl,--no-undefined", *objects, *libraries, cwd=tmp_path)


def test_every_symbol_has_our_prefix(build):
    assert all(name.startswith("mha_") for _, name in defined_symbols("-D", build / "libmha.so"))
    assert "cuda" not in needed_libraries(build / "libmha.so")

    # Weak symbols are instances of inline functions, which cannot clash with a user's.
    strong = [name for kind, name in defined_symbols(build / "libmha.a") if kind not in "uVW"]
    # nvcc exports the kernels of an anonymous namespace, under a name that is unique to the file.
    ours = re.compile(r"^mha_|_ZN3mha|_GLOBAL__N_")
    assert [name for name in strong if not ours.search(name)] == []


def test_a_dtype_left_out_has_no_kernels(build):
    kernels = run("nm", "--demangle", build / "libmha.a")
    assert "<__half" in kernels and "<__nv_bfloat16" not in kernels


@needs_nvcc
def test_a_copy_builds_with_one_line(tmp_path):
    run(ROOT / "tools/copy_layers.py", "--to", tmp_path, "softmax")
    shutil.copy(HERE / "one_layer.c", tmp_path / "app.c")
    command = documented_command("nvcc ").replace("-lcublasLt", "-DMHA_WITHOUT_F16")
    assert run("sh", "-c", command, cwd=tmp_path) == ""
    expect_ok(tmp_path / "a.out")


@needs_nvcc
@pytest.mark.parametrize(
    ("archs", "images"),
    [
        (None, {"sm_80", "sm_90a", "compute_80"}),
        ("120,90a,75", {"sm_75", "sm_90a", "sm_120", "compute_120"}),
        ("90a", {"sm_90a"}),
    ],
)
def test_the_build_carries_ptx_where_it_can(archs, images, tmp_path):
    options = [f"-DMHA_CUDA_ARCHS={archs}"] if archs else []
    run("cmake", "-S", ROOT, "-B", tmp_path, "-GNinja", "-DMHA_EXAMPLES=OFF", *options)
    assert set(re.findall(r",code=(\w+)", (tmp_path / "build.ninja").read_text())) == images


@needs_nvcc
def test_fast_math_leaves_rotary_its_accurate_angles():
    source = ROOT / "mha/kernels/cuda/rotary.cu"
    flags = ["-std=c++17", "-DMHA_WITH_CUDA", f"-I{ROOT}", "-arch=sm_80", "--use_fast_math"]
    ptx = run("nvcc", *flags, "--ptx", source, "-o", "/dev/stdout")
    assert "rotary_kernel" in ptx
    assert not re.search(r"\b(sin|cos|ex2|lg2)\.approx", ptx)


def test_a_serialised_wgmma_fails_the_build():
    check = ["sh", ROOT / "third_party/cuda/refuse_serial_wgmma.sh"]
    note = "ptxas info    : (C7510) Potential Performance Loss"
    assert attempt(*check, "echo", note).returncode == 1
    assert attempt(*check, "sh", "-c", "exit 3").returncode == 3
    assert run(*check, "echo", "ptxas info : 75 registers") == "ptxas info : 75 registers\n"
