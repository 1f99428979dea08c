find_package(Threads REQUIRED)
foreach(package fmt nlohmann_json CLI11 hwy)
  find_package(${package} CONFIG REQUIRED)
endforeach()

find_package(PkgConfig REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
foreach(package libjpeg libpng libwebp libwebpdemux libzip)
  pkg_check_modules(${package} REQUIRED IMPORTED_TARGET ${package})
endforeach()

# A shared protobuf crashes beside the copies in other Python packages, so ours is static.
pkg_check_modules(protobuf REQUIRED protobuf-lite)
find_program(PROTOC protoc REQUIRED)
find_library(PROTOBUF_LITE_ARCHIVE libprotobuf-lite.a REQUIRED)
find_library(UTF8_VALIDITY_ARCHIVE libutf8_validity.a REQUIRED)
list(FILTER protobuf_LINK_LIBRARIES INCLUDE REGEX "absl")
add_library(protobuf_lite_static INTERFACE)
target_include_directories(protobuf_lite_static SYSTEM INTERFACE ${protobuf_INCLUDE_DIRS})
target_link_libraries(protobuf_lite_static
  INTERFACE ${PROTOBUF_LITE_ARCHIVE} ${UTF8_VALIDITY_ARCHIVE} ${protobuf_LINK_LIBRARIES})

# The driver and NVRTC are opened at run time, so only their headers are needed.
find_path(CUDA_INCLUDE_DIR nvrtc.h REQUIRED
  PATH_SUFFIXES targets/x86_64-linux/include targets/sbsa-linux/include)
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${CUDA_INCLUDE_DIR})
