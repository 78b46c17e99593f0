include_directories(.)

if(PROJECT_BINARY_DIR STREQUAL "${PROJECT_SOURCE_DIR}/build")
  include(suite.cmake)
endif()

if(NOT CUBINET_TESTS)
  return()
endif()

add_library(cubin_tools STATIC ../tools/cubin/cubin.c ../tools/cubin/support.c)
target_include_directories(cubin_tools PUBLIC ../tools ../kernels_src ../include)
target_link_libraries(cubin_tools PUBLIC md)
set_target_properties(cubin_tools PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(scenario_support OBJECT scenarios/base.c scenarios/runner.c)
target_link_libraries(scenario_support PUBLIC harness)

file(GLOB scenario_sources CONFIGURE_DEPENDS scenarios/*.c)
list(FILTER scenario_sources EXCLUDE REGEX "/(base|runner|soak.*|faults)\\.c$")
add_executable(cubinet-scenarios ${scenario_sources})
target_link_libraries(cubinet-scenarios PRIVATE scenario_support cubinet Threads::Threads)

add_executable(cubinet-soak scenarios/soak.c scenarios/soak_cases.c)
target_link_libraries(cubinet-soak PRIVATE scenario_support cubinet Threads::Threads)

add_executable(cubinet-faults scenarios/faults.c)
target_link_libraries(cubinet-faults PRIVATE scenario_support cubinet-loader)
target_link_options(cubinet-faults PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=free)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  add_subdirectory(sim)
else()
  unset(CMAKE_CXX_COMPILER CACHE)
  message(STATUS "No C++ compiler: the simulated driver is left out")
endif()

find_path(CMOCKA_INCLUDE_DIR cmocka.h)
find_library(CMOCKA_LIBRARY cmocka)
if(CMOCKA_INCLUDE_DIR AND CMOCKA_LIBRARY)
  add_subdirectory(unit)
else()
  message(STATUS "No CMocka: the unit tests are left out")
endif()
