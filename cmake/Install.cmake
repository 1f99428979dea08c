include(CMakePackageConfigHelpers)

install(TARGETS ingot EXPORT ingot LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include OPTIONAL)
install(EXPORT ingot NAMESPACE ingot:: FILE ingotConfig.cmake DESTINATION lib/cmake/ingot)
write_basic_package_version_file(ingotConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ingotConfigVersion.cmake DESTINATION lib/cmake/ingot)
