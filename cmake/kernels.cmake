# Drives Makefile.cubin. Defines the target cubinet-kernels, which produces CUBINET_GENERATED_SOURCES.

find_program(GNU_MAKE NAMES gmake make REQUIRED)
find_program(XXD_PROGRAM xxd REQUIRED)
find_program(ZSTD_PROGRAM zstd REQUIRED)
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set(CUBINET_KERNEL_JOBS ${cores} CACHE STRING "How many kernels to compile at a time")

# pip has put NVRTC's wheel on the build's Python path.
set(nvrtc_variable)
if(SKBUILD AND "$ENV{NVRTC}" STREQUAL "")
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE python_path)
  list(TRANSFORM python_path APPEND /nvidia/*/lib/libnvrtc.so.1[0-9])
  file(GLOB nvrtc_files ${python_path})
  list(TRANSFORM nvrtc_files PREPEND NVRTC=)
  list(POP_FRONT nvrtc_files nvrtc_variable)
endif()

# Make cannot take paths with spaces. A relative one has none unless the build folder's own does.
file(RELATIVE_PATH work_dir ${PROJECT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/kernels)
string(REPLACE ";" "," sms "${CUBINET_SMS}")
string(REPLACE ";" "," globs "${CUBINET_VARIANTS}")
set(spare_tiles 0)
if(CUBINET_SPARE_TILES)
  set(spare_tiles 1)
endif()
set(make_cubins ${CMAKE_COMMAND} -E env --unset=MAKEFLAGS --unset=MAKELEVEL ${nvrtc_variable}
    ${GNU_MAKE} --silent -f Makefile.cubin WORK_DIR=${work_dir} CUBIN_DIR=${CUBINET_CUBIN_DIR}
    VARIANTS=${globs} SPARE_TILES=${spare_tiles})

execute_process(COMMAND ${make_cubins} SMS=${sms} targets
                WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} RESULT_VARIABLE failed
                OUTPUT_VARIABLE targets ERROR_VARIABLE complaint OUTPUT_STRIP_TRAILING_WHITESPACE)
if(failed)
  message(FATAL_ERROR "CUBINET_SMS or CUBINET_VARIANTS: ${complaint}")
endif()
message(STATUS "Kernel targets: ${targets}")

string(REPLACE " " ";" CUBINET_TARGETS ${targets})
list(TRANSFORM CUBINET_TARGETS REPLACE ".+" "${PROJECT_BINARY_DIR}/kernels/images_sm\\0.c"
     OUTPUT_VARIABLE CUBINET_GENERATED_SOURCES)
list(APPEND CUBINET_GENERATED_SOURCES ${PROJECT_BINARY_DIR}/kernels/table.c)

add_custom_target(cubinet-kernels
  COMMAND ${make_cubins} -j${CUBINET_KERNEL_JOBS} embed "SMS=${targets}"
          PTX_PROXY=$<BOOL:${CUBINET_PTX_PROXY}> "KERNEL_DEFINES=${CUBINET_KERNEL_DEFINES}"
  BYPRODUCTS ${CUBINET_GENERATED_SOURCES}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Bringing the cubins for ${targets} up to date"
  USES_TERMINAL VERBATIM)

# CUBINET_BUILT_VARIANTS has an item "NAME TARGET,... SOURCE MACRO=VALUE..." for each.
file(GLOB variant_lists CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels_src/*/variants.mk)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Makefile.cubin ${variant_lists})
execute_process(COMMAND ${make_cubins} SMS=${sms} variants WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
                OUTPUT_VARIABLE variants OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE "\n" ";" CUBINET_BUILT_VARIANTS "${variants}")
