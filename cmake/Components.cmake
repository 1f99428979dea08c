set(INGOT_GENERATED ${PROJECT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${INGOT_GENERATED})

add_library(ingot_headers INTERFACE)
target_include_directories(ingot_headers
  INTERFACE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(ingot_headers SYSTEM INTERFACE ${INGOT_GENERATED})

# What clang-tidy needs before it can read the sources.
add_custom_target(generated_headers)

# Sets `result` to every .cpp file under the given folders.
function(ingot_sources result)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

# Defines the static library ingot_NAME from src/NAME, or from the given FOLDERS under src/.
function(ingot_component name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "FOLDERS;LINK")
  if(NOT arg_FOLDERS)
    set(arg_FOLDERS ${name})
  endif()
  list(TRANSFORM arg_FOLDERS PREPEND src/)
  ingot_sources(sources ${arg_FOLDERS})
  if(NOT sources)
    set(sources ${INGOT_GENERATED}/empty.cpp)
    file(CONFIGURE OUTPUT ${sources} CONTENT "")
  endif()
  add_library(ingot_${name} STATIC ${sources})
  target_link_libraries(ingot_${name} PUBLIC ingot_headers ${arg_LINK})
endfunction()

# Compiles src/FOLDER/NAME.proto, to be included as "FOLDER/NAME.pb.h".
function(ingot_compile_protos target folder)
  file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${folder}/*.proto)
  foreach(proto IN LISTS protos)
    string(REGEX REPLACE "proto$" pb stem ${INGOT_GENERATED}/${proto})
    add_custom_command(OUTPUT ${stem}.cc ${stem}.h
      COMMAND ${PROTOC} --cpp_out=lite:${INGOT_GENERATED} ${proto}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/src
      DEPENDS src/${proto} VERBATIM)
    string(MAKE_C_IDENTIFIER ${proto} step)
    add_custom_target(${step} DEPENDS ${stem}.h)
    add_dependencies(generated_headers ${step})
    add_dependencies(${target} ${step})
    target_sources(${target} PRIVATE ${stem}.cc)
    set_source_files_properties(${stem}.cc PROPERTIES COMPILE_OPTIONS "-w;-fvisibility=hidden")
  endforeach()
endfunction()

# Defines ingot::cuda::kernel_sources over the text of every .cuh file in the folder.
function(ingot_embed_kernels target folder)
  file(GLOB kernels CONFIGURE_DEPENDS ${folder}/*.cuh)
  set(script ${PROJECT_SOURCE_DIR}/cmake/EmbedKernels.cmake)
  set(output ${INGOT_GENERATED}/kernel_source.cpp)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} "-DKERNELS=${kernels}" -DOUTPUT=${output} -P ${script}
    DEPENDS ${kernels} ${script} VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()
