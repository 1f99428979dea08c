# Run as a script: writes OUTPUT, a C++ file that holds the text of each file in KERNELS.
foreach(kernel IN LISTS KERNELS)
  cmake_path(GET kernel FILENAME name)
  file(READ ${kernel} text)
  string(APPEND names "\"${name}\",")
  string(APPEND texts "R\"ingot_kernel(${text})ingot_kernel\",\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"cuda/kernel_source.h\"

const ingot::cuda::KernelSources& ingot::cuda::kernel_sources() {
  static const KernelSources sources{{${names}}, {${texts}}};
  return sources;
}
")
