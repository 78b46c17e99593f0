file(GLOB unit_sources CONFIGURE_DEPENDS *.c)
list(FILTER unit_sources EXCLUDE REGEX driver_abi)
add_executable(cubinet-unit ${unit_sources} ../../tools/check/attention/reference.c
               ../../tools/check/formats.c)
target_include_directories(cubinet-unit PRIVATE .. ${CMOCKA_INCLUDE_DIR})
target_link_libraries(cubinet-unit PRIVATE cubinet-loader cubin_tools ${CMOCKA_LIBRARY} m)

# CMocka's library goes along, so that the build also runs on a machine without it.
get_filename_component(cmocka_file ${CMOCKA_LIBRARY} REALPATH)
configure_file(${cmocka_file} ${PROJECT_BINARY_DIR}/lib/libcmocka.so.0 COPYONLY)
set_target_properties(cubinet-unit PROPERTIES BUILD_RPATH "$ORIGIN/../lib")

file(GLOB wheel_headers ${PROJECT_SOURCE_DIR}/.deps/nvidia/*/include)
find_path(CUDA_HEADER_DIR cuda.h PATHS $ENV{CUDA_HOME}/include /usr/local/cuda/include ${wheel_headers})
if(CUDA_HEADER_DIR)
  target_sources(cubinet-unit PRIVATE driver_abi_test.c)
  target_include_directories(cubinet-unit SYSTEM PRIVATE ${CUDA_HEADER_DIR})
else()
  message(STATUS "No cuda.h: the driver's declarations are not compared with it")
endif()
