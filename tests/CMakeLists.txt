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
