# A project outside cubinet's tree. With GIT_URL it fetches cubinet, and else finds it installed.
cmake_minimum_required(VERSION 3.18)
project(consumer C)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(cubinet GIT_REPOSITORY ${GIT_URL} GIT_TAG main)
  FetchContent_MakeAvailable(cubinet)
else()
  find_package(cubinet 0.1 REQUIRED)
  add_executable(static-consumer main.c)
  target_link_libraries(static-consumer cubinet::static)
endif()

add_executable(consumer main.c)
target_link_libraries(consumer cubinet::cubinet ${CMAKE_DL_LIBS})
