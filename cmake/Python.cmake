# Assembles the importable package in python/ingot under the build folder.
set(package ${PROJECT_BINARY_DIR}/python/ingot)
set(INGOT_PYTHON_DESTINATION python/ingot CACHE STRING "Where the package is installed")

file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/ingot
  python/ingot/*.py python/ingot/*.pyi python/ingot/*.typed)
foreach(name IN LISTS python_files)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/ingot/${name} ${package}/${name} SYMBOLIC)
  install(FILES python/ingot/${name} DESTINATION ${INGOT_PYTHON_DESTINATION}/${folder})
endforeach()

ingot_sources(native_sources python/native)
if(native_sources)
  find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_SUPPRESS_WARNINGS ${native_sources})
  target_link_libraries(_native PRIVATE older_libstdcxx ingot ingot_headers fmt::fmt)
  file(RELATIVE_PATH to_lib /${INGOT_PYTHON_DESTINATION} /lib)
  set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package}
                                           INSTALL_RPATH $ORIGIN/${to_lib})
  add_dependencies(product _native)
  install(TARGETS _native LIBRARY DESTINATION ${INGOT_PYTHON_DESTINATION})
endif()
