load("@rules_cc//cc:defs.bzl", "cc_binary")
load("//tools:library.bzl", "C_FLAGS", "exports_for_tests", "if_cuda", "mha_library")

# Each NAME.c here is a program. The code they share lies in subfolders.
SHARED = glob(["*/*"])

mha_library(
    name = "shared",
    files = SHARED,
    visibility = ["//tests:__subpackages__"],
    deps = ["//:mha"],
)

exports_for_tests(SHARED)

[
    cc_binary(
        name = source.removesuffix(".c"),
        srcs = [source],
        copts = C_FLAGS,
        data = ["//:text"],
        local_defines = if_cuda(["MHA_WITH_CUDA"]),
        visibility = ["//tests:__subpackages__"],
        deps = [":shared"] + if_cuda(["@mha_cuda//:runtime"]) + (
            ["@mpi"] + if_cuda(["@mha_cuda//:nccl"]) if source.endswith("_parallel.c") else []
        ),
    )
    for source in glob(["*.c"])
]
