# The simulated driver: build/sim/libcuda.so.1, in a folder of its own so that only a library path
# that names it finds it.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# This folder's ptx/ comes before that of kernels_src. Kernels pun types as CUDA allows, and fuse
# only where they say so.
file(GLOB engine_sources CONFIGURE_DEPENDS engine/*.cpp)
add_library(sim_engine OBJECT ${engine_sources})
target_include_directories(sim_engine PUBLIC . ../../kernels_src ../../include)
target_compile_options(sim_engine PUBLIC $<$<COMPILE_LANGUAGE:CXX>:
  -fno-exceptions -fno-rtti -fno-strict-aliasing -ffp-contract=off -Wno-unknown-pragmas
  -Wno-sign-conversion -Wno-psabi>)

# These save a sixth of the simulation's time, and change no result.
file(STRINGS /proc/cpuinfo has_avx2 REGEX " avx2 " LIMIT_COUNT 1)
if(has_avx2 AND NOT CMAKE_CROSSCOMPILING)
  target_compile_options(sim_engine PUBLIC -mavx2 -mfma)
endif()

file(GLOB_RECURSE wrappers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ptx/*.cuh)
list(TRANSFORM wrappers REPLACE ".+" "#include \"\\0\"")

# Writes the file that compiles a variant for the host, and sets `host_source` to its path.
function(write_host_source name source macros)
  list(TRANSFORM macros REPLACE "([^=]+)=(.*)" "#define \\1 \\2")
  list(JOIN macros "\n" macros)
  if(NOT source MATCHES blackwell)
    list(FILTER wrappers EXCLUDE REGEX "/sm1[0-9]0/")
  endif()
  list(JOIN wrappers "\n" wrappers)
  set(host_source ${CMAKE_CURRENT_BINARY_DIR}/variants/${name}.cpp)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/variant.cpp.in ${host_source} @ONLY)
  set(host_source ${host_source} PARENT_SCOPE)
endfunction()

set(host_sources)
foreach(variant IN LISTS CUBINET_BUILT_VARIANTS)
  string(REPLACE " " ";" words ${variant})
  list(POP_FRONT words name targets source)
  write_host_source(${name} ${source} "${words}")
  list(APPEND host_sources ${host_source})
endforeach()
set(CUBINET_SIM_OPTIMISATION -O2 CACHE STRING "How the simulated kernels are optimised")
set_source_files_properties(${host_sources} PROPERTIES COMPILE_OPTIONS ${CUBINET_SIM_OPTIMISATION})

file(GLOB driver_sources CONFIGURE_DEPENDS driver/*.c)
add_library(sim_driver MODULE ${driver_sources} ${host_sources})
target_include_directories(sim_driver PRIVATE ../../loader)
target_link_libraries(sim_driver PRIVATE sim_engine cubin_tools Threads::Threads)
target_link_options(sim_driver PRIVATE LINKER:-soname,libcuda.so.1 LINKER:--as-needed)
set_target_properties(sim_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)

# cubinet-ptx runs another compiler's PTX on the engine, which validates its model of Blackwell.
add_executable(cubinet-ptx interpreter/main.cpp interpreter/parse.cpp interpreter/execute.cpp interpreter/tensor_cores.cpp)
target_link_libraries(cubinet-ptx PRIVATE sim_engine)

# cubinet-wrappers runs one probe kernel both here and on a GPU.
set(probe_images ${PROJECT_BINARY_DIR}/kernels/probe_images.c)
add_custom_target(probe_cubins
  COMMAND tests/wrappers/embed-probe ${PROJECT_BINARY_DIR}/kernels ${CUBINET_TARGETS}
  BYPRODUCTS ${probe_images} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} VERBATIM)
add_dependencies(probe_cubins cubinet-kernels)
write_host_source(wrapper_probe ../tests/wrappers/probe.cu "")
add_executable(cubinet-wrappers ../wrappers/main.c ${host_source} ${probe_images})
add_dependencies(cubinet-wrappers probe_cubins)
target_link_libraries(cubinet-wrappers PRIVATE sim_engine harness cubinet)
