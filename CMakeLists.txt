cmake_minimum_required(VERSION 3.18)

file(STRINGS include/cubinet/core.h version_line REGEX "define CUBINET_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(cubinet VERSION ${version} LANGUAGES C)

set(CUBINET_SMS native CACHE STRING "GPUs to build for: all, native, or a list such as 80;87")
set(CUBINET_CUBIN_DIR cubins CACHE STRING "Where cubins go, from the source tree's root")
set(CUBINET_KERNEL_DEFINES "" CACHE STRING "MACRO=VALUE words for every kernel, for experiments")
option(CUBINET_PTX_PROXY "Embed PTX for targets before sm_90, to check them on a later GPU" OFF)
option(CUBINET_TESTS "Build the simulated driver and the test suites" ON)
set(CUBINET_SIM_VARIANTS "." CACHE STRING "A regex: the variants that the simulated driver runs")
option(CUBINET_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion
                    -Wno-missing-field-initializers $<$<BOOL:${CUBINET_WERROR}>:-Werror>)

# Programs find the library beside them, in a build tree that was moved and once installed.
include(GNUInstallDirs)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN/${bin_to_lib}")

find_package(Threads REQUIRED)
find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_STATIC_LIBRARY libzstd.a)
if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_STATIC_LIBRARY)
  message(FATAL_ERROR "zstd.h and libzstd.a are needed (libzstd-dev); tools/quickstart installs them")
endif()

include(cmake/kernels.cmake)

# The tests link these objects too, to see inside.
add_library(loader OBJECT
  loader/api.c loader/compatibility.c loader/context.c loader/device.c loader/driver.c
  loader/dtype.c loader/environment.c loader/lifetime.c loader/match.c loader/modules.c
  loader/plan.c loader/sized.c loader/status.c loader/table.c
  loader/ops/attention.c loader/ops/attention_args.c loader/ops/attention_choice.c
  loader/ops/attention_memo.c loader/ops/attention_params.c loader/ops/attention_plan.c
  loader/ops/attention_validate.c
  loader/ops/cache_write.c loader/ops/cache_write_args.c loader/ops/layer_args.c
  loader/ops/layer_params.c loader/ops/merge.c
  loader/ops/gemm.c loader/ops/gemm_args.c loader/ops/gemm_choice.c loader/ops/gemm_model.c
  loader/ops/gemm_params.c loader/ops/pack.c loader/ops/pack_args.c loader/ops/packing.c loader/ops/quantize.c
  ${CUBINET_GENERATED_SOURCES})
add_dependencies(loader kernels)
set_target_properties(loader PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(loader PUBLIC include loader kernels_src PRIVATE ${ZSTD_INCLUDE_DIR})
target_compile_options(loader PRIVATE -fno-math-errno) # square roots need no libm
target_link_libraries(loader PUBLIC ${ZSTD_STATIC_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})

add_library(cubinet SHARED)
target_include_directories(cubinet PUBLIC include)
target_link_libraries(cubinet PRIVATE loader)
target_link_options(cubinet PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/loader/exports.map LINKER:-Bsymbolic-functions)
set_target_properties(cubinet PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                      LINK_DEPENDS ${PROJECT_SOURCE_DIR}/loader/exports.map)

add_executable(cubinet-cli
  tools/cli/attention_requests.c tools/cli/doctor.c tools/cli/extract.c tools/cli/gemm_requests.c
  tools/cli/json.c tools/cli/list.c tools/cli/main.c
  tools/cli/match.c tools/cli/options.c tools/cli/spellings.c)
target_link_libraries(cubinet-cli PRIVATE cubinet)
set_target_properties(cubinet-cli PROPERTIES OUTPUT_NAME cubinet)

add_executable(decode-step examples/decode_step.c)
target_include_directories(decode-step PRIVATE include)
target_link_libraries(decode-step PRIVATE m ${CMAKE_DL_LIBS})

add_subdirectory(tests)

install(TARGETS cubinet cubinet-cli cubinet-check)
install(DIRECTORY include/cubinet TYPE INCLUDE)
