"""The switches that leave kernels out: such a library runs switches.c on the simulator."""

from consumer import HERE, ROOT, STRICT, expect_ok, layer_files, run

SIMULATOR = ROOT / "tests/simulator"
FLAGS = [f"-I{ROOT}", f"-I{SIMULATOR / 'include'}", "-DMHA_WITH_CUDA"]
SWITCHES = ["-DMHA_WITHOUT_BF16", "-DMHA_MAX_TUNED_HEAD_SIZE=64"]


def test_what_is_left_out_is_refused_or_passed_on(tmp_path):
    # Two layers, without optimisation: compiling is nearly all of this test's time.
    files = [ROOT / file for file in layer_files("attention", "softmax")]
    simulator = [file for file in SIMULATOR.glob("*.cc") if not file.stem.endswith("_test")]
    simulator.remove(SIMULATOR / "cublas.cc")
    cxx = ["c++", "-std=c++17", "-fno-strict-aliasing", "-Wno-psabi"]
    compilers = {
        ".c": ["cc", "-std=c11", *STRICT],
        ".cc": cxx,
        ".cu": [*cxx, "-xc++", "-include", SIMULATOR / "include/cuda_language.h"],
    }
    for number, file in enumerate([HERE / "switches.c", *files, *simulator]):
        if file.suffix in compilers:
            compiler = compilers[file.suffix]
            run(*compiler, *FLAGS, *SWITCHES, "-c", file, "-o", f"{number}.o", cwd=tmp_path)
    run("c++", "-fsanitize=address", *tmp_path.glob("*.o"), cwd=tmp_path)
    expect_ok(tmp_path / "a.out")
