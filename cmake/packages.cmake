# The static library, the installation, and CPack's tarball and .deb.

# One object that holds zstd too, and in which only cubinet_* is global: nothing can clash with a
# program's own names.
set(whole_object ${PROJECT_BINARY_DIR}/cubinet.o)
add_custom_command(OUTPUT ${whole_object}
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -o ${whole_object} $<TARGET_OBJECTS:cubinet-loader>
          ${ZSTD_STATIC_LIBRARY}
  COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=cubinet_* ${whole_object}
  DEPENDS cubinet-loader $<TARGET_OBJECTS:cubinet-loader> COMMAND_EXPAND_LISTS VERBATIM)
add_library(cubinet-static STATIC ${whole_object})
add_library(cubinet::static ALIAS cubinet-static)
set_target_properties(cubinet-static PROPERTIES OUTPUT_NAME cubinet EXPORT_NAME static
                      LINKER_LANGUAGE C ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
target_include_directories(cubinet-static PUBLIC ${public_includes})
target_link_libraries(cubinet-static INTERFACE pthread ${CMAKE_DL_LIBS})

install(TARGETS cubinet cubinet-static EXPORT cubinet)
install(TARGETS cubinet-cli cubinet-check cubinet-generate)
install(DIRECTORY include/cubinet TYPE INCLUDE)
install(FILES LICENSE NOTICE README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

# The interface only grows, so any later version serves.
include(CMakePackageConfigHelpers)
write_basic_package_version_file(cubinet-config-version.cmake COMPATIBILITY AnyNewerVersion)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/cubinet)
install(EXPORT cubinet NAMESPACE cubinet:: FILE cubinet-targets.cmake DESTINATION ${package_dir})
install(FILES cmake/cubinet-config.cmake ${PROJECT_BINARY_DIR}/cubinet-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH pc_to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/cubinet.pc.in cubinet.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cubinet.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(NOT is_top_level)
  return()
endif()

# A package that lacks some targets says in its name which it has.
set(package_name cubinet-${PROJECT_VERSION})
if(NOT "all" IN_LIST CUBINET_SMS)
  list(JOIN CUBINET_TARGETS "-sm" only)
  string(APPEND package_name -sm${only})
endif()
set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_FILE_NAME ${package_name}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The cubinet project" CACHE STRING "The .deb's maintainer")
set(CPACK_PACKAGE_DESCRIPTION "Kernels for LLM inference that need only the NVIDIA driver.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
string(REGEX REPLACE "^aarch64$" arm64 architecture ${CMAKE_SYSTEM_PROCESSOR})
string(REGEX REPLACE "^x86_64$" amd64 CPACK_DEBIAN_PACKAGE_ARCHITECTURE ${architecture})
execute_process(COMMAND ${CMAKE_C_COMPILER} -dM -E -include features.h -x c /dev/null OUTPUT_VARIABLE macros)
string(REGEX MATCH "__GLIBC_MINOR__ ([0-9]+)" macros "${macros}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.${CMAKE_MATCH_1})")
include(CPack)
