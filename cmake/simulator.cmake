# mha_sim: the whole library, CUDA sources included, compiled by the host compiler against the
# simulator's stand-in CUDA headers. See docs/simulator.md.

set(simulator_dir ${PROJECT_SOURCE_DIR}/tests/simulator)
file(GLOB simulator_sources CONFIGURE_DEPENDS ${simulator_dir}/*.cc)
list(FILTER simulator_sources EXCLUDE REGEX "_test\\.cc$")

# Makes the host compiler treat the given files as CUDA C++, under AddressSanitizer.
# At -O1 the attention kernels take more than three times as long to compile.
function(mha_simulate_sources)
  set(flags -xc++ -include ${simulator_dir}/include/cuda_language.h -Og -g1 -UNDEBUG
            -fsanitize=address,alignment -fno-sanitize-recover=all -fno-strict-aliasing
            -fno-sanitize-address-use-after-scope -Wno-unknown-pragmas -Wno-psabi)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "${flags}")
endfunction()

# The simulator itself writes where it has told AddressSanitizer that kernels may not.
set_source_files_properties(${simulator_sources} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)

set(kernels ${mha_cu_sources} ${mha_example_sources})
list(FILTER kernels INCLUDE REGEX "\\.cu$")
mha_simulate_sources(${kernels})

add_library(mha_sim STATIC ${mha_c_sources} ${mha_cuda_c_sources} ${mha_cu_sources}
                           ${mha_example_sources} ${simulator_sources})
target_include_directories(mha_sim BEFORE PUBLIC ${simulator_dir}/include)
target_compile_definitions(mha_sim PUBLIC MHA_WITH_CUDA)
target_compile_options(mha_sim PRIVATE -O2 -g1 -UNDEBUG -Wno-unknown-pragmas)
target_link_options(mha_sim PUBLIC -fsanitize=address,alignment)
target_link_libraries(mha_sim PUBLIC m Threads::Threads)

# The examples on the simulator, such as train_sim, are built only when asked for by name.
file(GLOB programs CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.c)
foreach(program ${programs})
  cmake_path(GET program STEM name)
  add_executable(${name}_sim EXCLUDE_FROM_ALL ${program})
  target_link_libraries(${name}_sim PRIVATE mha_sim)
endforeach()
