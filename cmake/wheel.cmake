# What goes into the Python package, beside its modules. A wheel holds no symbolic links.

set_target_properties(cubinet-cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(FILES $<TARGET_FILE:cubinet> DESTINATION cubinet/lib RENAME libcubinet.so.0)
install(TARGETS cubinet-cli DESTINATION cubinet/bin)
install(DIRECTORY include/cubinet DESTINATION cubinet/include)

execute_process(COMMAND ${Python_EXECUTABLE} tools/interface.py include RESULT_VARIABLE failed
                WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_FILE ${PROJECT_BINARY_DIR}/interface.json)
if(failed)
  message(FATAL_ERROR "tools/interface.py cannot read the headers")
endif()
install(FILES ${PROJECT_BINARY_DIR}/interface.json DESTINATION cubinet)
