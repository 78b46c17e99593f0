# Defines cubinet::cubinet, the shared library, and cubinet::static.
include("${CMAKE_CURRENT_LIST_DIR}/cubinet-targets.cmake")
