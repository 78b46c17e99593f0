# What goes into the Python package, beside its modules. A wheel holds no symbolic links.

set_target_properties(cubinet-cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
install(FILES $<TARGET_FILE:cubinet> DESTINATION cubinet/lib RENAME libcubinet.so.0)
install(TARGETS cubinet-cli DESTINATION cubinet/bin)
install(DIRECTORY include/cubinet DESTINATION cubinet/include)
