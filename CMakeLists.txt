cmake_minimum_required(VERSION 3.28)
project(ingot VERSION 0.1.0 LANGUAGES CXX)

option(INGOT_BUILD_TESTS "Build the C++ tests" ON)
option(INGOT_BUILD_PYTHON "Build the Python module" ON)
set(INGOT_SANITIZE "" CACHE STRING "address (with UBSan, and needs Clang) or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
# The build folder is laid out like an installation, so one search path serves both.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
add_link_options(LINKER:--as-needed)
if(INGOT_SANITIZE STREQUAL address)
  # The last two keep the layouts and names of Abseil's library, which GCC built without them.
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -O1
                      -DNDEBUG_SANITIZER -fclang-abi-compat=17)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so
    OUTPUT_VARIABLE asan OUTPUT_STRIP_TRAILING_WHITESPACE)
  # Shared, so that Python can load it first.
  cmake_path(GET asan PARENT_PATH asan_folder)
  add_link_options(-fsanitize=address,undefined -shared-libsan LINKER:-rpath,${asan_folder})
elseif(INGOT_SANITIZE STREQUAL thread)
  add_link_options(-fsanitize=thread)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Components.cmake)

# Each component is a static library of every .cpp file under its folders.
ingot_component(ir FOLDERS ir support LINK fmt::fmt PkgConfig::xxhash Threads::Threads)
ingot_component(plan LINK ingot_ir)
ingot_component(onnx LINK ingot_ir protobuf_lite_static)
ingot_component(passes LINK ingot_plan)
ingot_component(cpu LINK ingot_plan hwy::hwy hwy::hwy_contrib)
ingot_component(cuda LINK ingot_plan cuda_headers ${CMAKE_DL_LIBS})
ingot_component(runtime FOLDERS runtime quantize
  LINK ingot_onnx ingot_passes ingot_cpu ingot_cuda ingot_vision
       nlohmann_json::nlohmann_json PkgConfig::libzip)
ingot_component(vision
  LINK ingot_onnx ingot_runtime PkgConfig::libjpeg PkgConfig::libpng PkgConfig::libwebp
       PkgConfig::libwebpdemux)
# Loops over pixels need the vectoriser.
set_source_files_properties(src/vision/resample.cpp src/vision/best_class.cpp
  PROPERTIES COMPILE_OPTIONS -O3)

set_property(TARGET ingot_runtime APPEND PROPERTY COMPILE_DEFINITIONS
  INGOT_VERSION="${PROJECT_VERSION}")
ingot_compile_protos(ingot_onnx src/onnx)
ingot_embed_kernels(ingot_cuda src/cuda/kernels)

# What users get. `product` is all of it, without the tests.
add_custom_target(product)

add_library(older_libstdcxx OBJECT cmake/older_libstdcxx.cpp)

add_library(ingot SHARED $<TARGET_OBJECTS:ingot_ir> $<TARGET_OBJECTS:ingot_runtime>
                         $<TARGET_OBJECTS:ingot_vision>)
add_library(ingot::ingot ALIAS ingot)
target_link_libraries(ingot PRIVATE older_libstdcxx ingot_runtime)
target_compile_features(ingot PUBLIC cxx_std_20)
target_include_directories(ingot PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:include>)
target_link_options(ingot PRIVATE LINKER:--no-undefined LINKER:-Bsymbolic-functions
                                  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(ingot INTERFACE LINKER:-rpath-link,${protobuf_LIBDIR})
set_target_properties(ingot PROPERTIES INSTALL_RPATH $ORIGIN
                                       LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_dependencies(product ingot)

ingot_sources(cli_sources src/cli)
if(cli_sources)
  add_executable(ingot_cli ${cli_sources})
  target_link_libraries(ingot_cli PRIVATE ingot ingot_headers CLI11::CLI11 fmt::fmt
                                          nlohmann_json::nlohmann_json)
  target_link_libraries(ingot_cli PRIVATE older_libstdcxx)
  set_target_properties(ingot_cli PROPERTIES OUTPUT_NAME ingot INSTALL_RPATH $ORIGIN/../lib)
  add_dependencies(product ingot_cli)
  install(TARGETS ingot_cli RUNTIME DESTINATION bin)
endif()

if(INGOT_BUILD_PYTHON)
  include(cmake/Python.cmake)
endif()
if(INGOT_BUILD_TESTS)
  enable_testing()
  include(cmake/Tests.cmake)
  include(cmake/Sanitizers.cmake)
endif()
include(cmake/Install.cmake)
