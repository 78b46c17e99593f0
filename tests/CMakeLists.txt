# The GPU programs need no test framework, so that they run on any machine with a driver.

add_library(harness STATIC
  harness/attention_case.c harness/attention_verify.c harness/buffer.c harness/gpu.c
  harness/report.c reference/attention.c reference/formats.c ../tools/cli/json.c)
target_include_directories(harness PUBLIC . ../loader ../tools ../kernels_src)
target_link_libraries(harness PUBLIC cubinet m ${CMAKE_DL_LIBS})

add_executable(cubinet-check
  harness/main.c harness/attention_bench.c harness/attention_check.c harness/host_bench.c
  harness/timing.c)
target_link_libraries(cubinet-check PRIVATE harness)

if(NOT CUBINET_TESTS)
  return()
endif()

add_library(cubin_tools STATIC ../tools/cubin/cubin.c ../tools/cubin/sha256.c ../tools/cubin/support.c)
target_include_directories(cubin_tools PUBLIC ../tools ../kernels_src)
target_link_libraries(cubin_tools PUBLIC m)
set_target_properties(cubin_tools PROPERTIES POSITION_INDEPENDENT_CODE ON)

enable_language(CXX)
add_subdirectory(sim)
