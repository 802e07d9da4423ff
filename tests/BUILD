load("@rules_cc//cc:defs.bzl", "cc_library")
load("//tools:library.bzl", "C_FLAGS", "if_cuda")
load(":defs.bzl", "CXX_FLAGS", "mha_test", "simulated_library", "sources")

package(default_testonly = True)

# A target for each test file; defs.bzl says what its name decides.
[mha_test(source) for source in sources("**/*_test.cc", "**/*_test.cu")]

test_suite(
    name = "native",
    tags = ["native"],
)

test_suite(
    name = "simulated",
    tags = ["simulated"],
)

# Those that start threads, for ThreadSanitizer.
test_suite(
    name = "threads",
    tags = ["threads"],
)

# Headers without code, so that one object can be linked to the library or to the simulator.
cc_library(
    name = "headers",
    textual_hdrs = sources("**/*.h", "**/*.cuh") + [
        "//:headers",
        "//examples:headers",
    ],
    deps = ["@googletest//:gtest"],
)

# The tester and oracle. Files named cuda* may call the CUDA runtime: they are compiled for each
# library that the tests link, the others once.
SUPPORT = sources("support/*.cc")

CUDA_SUPPORT = [file for file in SUPPORT if file.startswith("support/cuda")]

cc_library(
    name = "support",
    srcs = [file for file in SUPPORT if file not in CUDA_SUPPORT],
    copts = CXX_FLAGS + ["-O1"],
    deps = [":headers"],
    alwayslink = True,
)

cc_library(
    name = "on_library",
    srcs = CUDA_SUPPORT,
    copts = CXX_FLAGS,
    local_defines = if_cuda(["MHA_WITH_CUDA"]),
    deps = [
        ":support",
        "//examples:shared",
        "@googletest//:gtest_main",
    ] + if_cuda(["@mha_cuda//:runtime"]),
    alwayslink = True,
)

cc_library(
    name = "on_simulator",
    srcs = CUDA_SUPPORT,
    copts = CXX_FLAGS,
    deps = [
        ":support",
        ":simulated_c",
        "@googletest//:gtest_main",
    ],
    alwayslink = True,
)

# The whole library again, compiled by the host compiler against the simulator's CUDA headers.
filegroup(
    name = "c_sources",
    srcs = [
        "//:c_sources",
        "//examples:c_sources",
    ],
)

cc_library(
    name = "simulated_c",
    srcs = [":c_sources"],
    copts = C_FLAGS + [
        "-O2",
        "-g1",
        "-UNDEBUG",
    ],
    deps = [":simulated_kernels"],
    alwayslink = True,
)

simulated_library(
    name = "simulated_kernels",
    srcs = [
        "//:cu_sources",
        "//examples:cu_sources",
    ],
)

cc_library(
    name = "simulator",
    srcs = [file for file in sources("simulator/*.cc") if not file.endswith("_test.cc")],
    copts = CXX_FLAGS + [
        "-O2",
        "-g1",
        "-fno-sanitize=all",  # It writes where it has told AddressSanitizer that kernels may not.
        "-Wno-unknown-pragmas",
    ],
    defines = ["MHA_WITH_CUDA"],
    includes = ["simulator/include"],
    linkopts = ["-fsanitize=address,alignment"],
    deps = [":headers"],
    alwayslink = True,
)
