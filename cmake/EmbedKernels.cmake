# Run as a script: writes OUTPUT, a C++ file that holds the text of each file in KERNELS.
set(cases "")
foreach(kernel IN LISTS KERNELS)
  cmake_path(GET kernel FILENAME name)
  file(READ ${kernel} text)
  string(APPEND cases "  if (file_name == \"${name}\") return R\"ingot_kernel(${text})ingot_kernel\";\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/kernel_source.h\"

#include <stdexcept>
#include <string>

std::string_view ingot::cuda::kernel_source(std::string_view file_name) {
${cases}  throw std::out_of_range(\"no kernel source is named \" + std::string(file_name));
}
")
