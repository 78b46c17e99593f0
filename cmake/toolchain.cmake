# Builds for CUBINET_ARCH and glibc 2.28, with what install_toolchain (tools/toolchain.sh) has put in
# .deps/. It reads the environment, since CMake's own trial builds get no other variable.

set(arch $ENV{CUBINET_ARCH})
get_filename_component(toolchain ${CMAKE_CURRENT_LIST_DIR}/../.deps/toolchain-${arch} ABSOLUTE)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR ${arch})
set(CMAKE_C_COMPILER ${toolchain}/bin/${arch}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${toolchain}/bin/${arch}-conda-linux-gnu-g++)
set(CMAKE_C_FLAGS_INIT "-isystem ${toolchain}/static/include")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-L${toolchain}/static/lib -Wl,--enable-new-dtags")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-L${toolchain}/static/lib -static-libstdc++ -static-libgcc")
set(CMAKE_FIND_ROOT_PATH ${toolchain}/static)
set(CMAKE_INCLUDE_PATH /include)
set(CMAKE_LIBRARY_PATH /lib)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
