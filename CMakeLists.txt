cmake_minimum_required(VERSION 3.18)

file(STRINGS include/cubinet/core.h version_line REGEX "define CUBINET_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(cubinet VERSION ${version} DESCRIPTION "Precompiled CUDA kernels for LLM serving" LANGUAGES C)
string(COMPARE EQUAL ${CMAKE_SOURCE_DIR} ${PROJECT_SOURCE_DIR} is_top_level)

set(CUBINET_SMS native CACHE STRING "GPUs to build for: all, native, or a list such as 80;87")
set(CUBINET_VARIANTS * CACHE STRING "Globs: the kernel variants to build")
set(CUBINET_CUBIN_DIR cubins CACHE STRING "Where cubins go, from the source tree's root")
set(CUBINET_KERNEL_DEFINES "" CACHE STRING "MACRO=VALUE words for every kernel, for experiments")
option(CUBINET_PTX_PROXY "Embed PTX for targets before sm_90, to check them on a later GPU" OFF)
option(CUBINET_SPARE_TILES "Give sm_90a the portable tiles that only other GPUs need" OFF)
option(CUBINET_PROGRAMS "Build and install the programs and the static library too" ${is_top_level})
option(CUBINET_TESTS "With the programs, build the simulated driver and the test suites" ON)
option(CUBINET_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  if(is_top_level)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  else()
    add_compile_options(-O2)
  endif()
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
find_path(MD_INCLUDE_DIR sha2.h)
find_library(JANSSON_STATIC_LIBRARY libjansson.a)
if(NOT ZSTD_INCLUDE_DIR OR NOT ZSTD_STATIC_LIBRARY OR NOT MD_INCLUDE_DIR OR
   (CUBINET_PROGRAMS AND NOT JANSSON_STATIC_LIBRARY))
  message(FATAL_ERROR "libzstd.a, libmd and, for the programs, libjansson.a are needed. On Debian or "
                      "Ubuntu:\n  apt-get install make xxd zstd libzstd-dev libmd-dev libjansson-dev")
endif()

include(cmake/kernels.cmake)

# The tests link these objects too, to see inside.
file(GLOB_RECURSE loader_sources CONFIGURE_DEPENDS loader/*.c)
add_library(cubinet-loader OBJECT ${loader_sources} ${CUBINET_GENERATED_SOURCES})
add_dependencies(cubinet-loader cubinet-kernels)
set_target_properties(cubinet-loader PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(cubinet-loader PUBLIC include loader kernels_src PRIVATE ${ZSTD_INCLUDE_DIR})
target_compile_options(cubinet-loader PRIVATE -fno-math-errno) # square roots need no libm
target_link_libraries(cubinet-loader PUBLIC ${ZSTD_STATIC_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})

add_library(cubinet SHARED)
add_library(cubinet::cubinet ALIAS cubinet)
set(public_includes $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(cubinet PUBLIC ${public_includes})
target_link_libraries(cubinet PRIVATE cubinet-loader)
target_link_options(cubinet PRIVATE
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/loader/exports.map LINKER:-Bsymbolic-functions)
set_target_properties(cubinet PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0 INSTALL_RPATH ""
                      LINK_DEPENDS ${PROJECT_SOURCE_DIR}/loader/exports.map)

if(NOT CUBINET_PROGRAMS)
  install(TARGETS cubinet)
  return()
endif()

file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS tools/cli/*.c)
add_executable(cubinet-cli ${cli_sources})
target_include_directories(cubinet-cli PRIVATE tools loader)
target_link_libraries(cubinet-cli PRIVATE cubinet ${JANSSON_STATIC_LIBRARY})
set_target_properties(cubinet-cli PROPERTIES OUTPUT_NAME cubinet)

if(SKBUILD)
  include(cmake/wheel.cmake)
  return()
endif()

foreach(example decode_step serve_loop)
  string(REPLACE _ - program ${example})
  add_executable(${program} examples/${example}.c)
  target_include_directories(${program} PRIVATE include)
  target_link_libraries(${program} PRIVATE m ${CMAKE_DL_LIBS})
endforeach()

add_executable(cubinet-generate examples/generate/main.c)
target_include_directories(cubinet-generate PRIVATE include)
target_link_libraries(cubinet-generate PRIVATE m ${JANSSON_STATIC_LIBRARY} ${CMAKE_DL_LIBS})
set_target_properties(cubinet-generate PROPERTIES BUILD_RPATH "$ORIGIN/../lib")
add_dependencies(cubinet-generate cubinet)

# It needs no test framework, so that it runs on any machine with a driver.
file(GLOB_RECURSE check_sources CONFIGURE_DEPENDS tools/check/*.c)
list(FILTER check_sources EXCLUDE REGEX "/main\\.c$")
add_library(harness STATIC ${check_sources})
target_include_directories(harness PUBLIC include loader tools kernels_src)
target_link_libraries(harness PUBLIC m ${JANSSON_STATIC_LIBRARY} ${CMAKE_DL_LIBS} Threads::Threads)
add_executable(cubinet-check tools/check/main.c)
target_link_libraries(cubinet-check PRIVATE harness cubinet)

add_library(cubinet-model MODULE EXCLUDE_FROM_ALL tools/bench/predict.c)
target_link_libraries(cubinet-model PRIVATE cubinet-loader)

enable_testing()
add_subdirectory(tests)
include(cmake/packages.cmake)
