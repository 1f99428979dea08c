# Included once the targets exist. INGOT_SANITIZE is empty, "address" (with UBSan) or "thread".
if(INGOT_SANITIZE STREQUAL thread)
  # Only the files that start threads or synchronise them, so that the rest need no compiling.
  ingot_sources(sources src tests/runtime)
  foreach(source IN LISTS sources)
    file(STRINGS ${source} lines LIMIT_COUNT 1 REGEX "mutex|atomic|_lock|std::j?thread")
    if(lines)
      set_property(SOURCE ${source} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=thread -g1 -O1)
    endif()
  endforeach()
elseif(INGOT_SANITIZE STREQUAL address)
  # libFuzzer steers by the coverage of the code that reads files.
  ingot_sources(sources src/onnx src/ir)
  set_property(SOURCE ${sources} src/runtime/engine_file.cpp src/runtime/settings.cpp
                      src/runtime/npy.cpp src/quantize/cache.cpp src/vision/netpbm.cpp
    APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  # These spend little time in the tests, and much in the optimiser.
  foreach(target ingot_cuda ingot_runtime ingot_vision ingot_cli)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  # Clang 21 leaves out some of the templates that a cloned function uses.
  set_property(SOURCE src/vision/resample.cpp
    APPEND PROPERTY COMPILE_OPTIONS "-Dtarget_clones(...)=noinline")
  # The mock's empty functions all have one type.
  target_compile_options(mock_driver PRIVATE -fno-sanitize=function)
  target_link_libraries(fuzzer PRIVATE -fsanitize=fuzzer)
elseif(INGOT_SANITIZE)
  message(FATAL_ERROR "INGOT_SANITIZE must be address or thread")
endif()
