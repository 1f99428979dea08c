# Each folder tests/NAME with C++ files becomes the GoogleTest executable test_NAME.
find_package(GTest CONFIG REQUIRED)

add_library(test_dependencies INTERFACE)
target_include_directories(test_dependencies INTERFACE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_dependencies INTERFACE ingot_runtime GTest::gtest)
target_link_options(test_dependencies INTERFACE LINKER:-rpath-link,${protobuf_LIBDIR})

ingot_sources(support_sources tests/support)
set(support test_dependencies)
if(support_sources)
  set(support test_support)
  add_library(test_support STATIC ${support_sources})
  target_link_libraries(test_support PUBLIC test_dependencies)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/tests tests/*/*.cpp)
list(TRANSFORM test_sources REPLACE "/.*" "" OUTPUT_VARIABLE suites)
list(REMOVE_DUPLICATES suites)
list(REMOVE_ITEM suites support)
foreach(suite IN LISTS suites)
  ingot_sources(sources tests/${suite})
  list(FILTER sources EXCLUDE REGEX /libfuzzer/)
  add_executable(test_${suite} ${sources})
  # Optimising GoogleTest's macros takes far longer than running them.
  target_compile_options(test_${suite} PRIVATE -O0)
  target_link_libraries(test_${suite} PRIVATE ${support} GTest::gtest_main)
  set_target_properties(test_${suite} PROPERTIES RUNTIME_OUTPUT_DIRECTORY tests)
  add_test(NAME ${suite} COMMAND test_${suite} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endforeach()

# It links only where libFuzzer does: see Sanitizers.cmake.
add_executable(fuzzer EXCLUDE_FROM_ALL tests/fuzz/readers.cpp tests/fuzz/libfuzzer/entry.cpp)
target_link_libraries(fuzzer PRIVATE test_dependencies)

ingot_sources(sources tests/mocks/driver)
add_library(mock_driver MODULE ${sources})
target_link_libraries(mock_driver PRIVATE ingot_headers cuda_headers older_libstdcxx)
set_target_properties(mock_driver PROPERTIES LIBRARY_OUTPUT_DIRECTORY mocks OUTPUT_NAME cuda
                                             SUFFIX .so.1)
