// libFuzzer's way into the reader that $INGOT_FUZZ_READER names. The first argument is the corpus.

#include <ingot/error.h>
#include <ingot/log.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "fuzz/readers.h"

namespace {

const ingot::test::Reader& chosen_reader() {
  const char* name = std::getenv("INGOT_FUZZ_READER");
  for (const ingot::test::Reader& reader : ingot::test::readers()) {
    if (name != nullptr && reader.name == name) return reader;
  }
  throw ingot::OptionError("INGOT_FUZZ_READER names no reader");
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  ingot::set_log_level(ingot::LogLevel::Off);
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  const std::filesystem::path corpus = (*argv)[1];
  int number = 0;
  for (const std::string& example : chosen_reader().examples()) {
    std::ofstream(corpus / ("example-" + std::to_string(number++)), std::ios::binary) << example;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const ingot::test::Reader& reader = chosen_reader();
  try {
    reader.read({reinterpret_cast<const char*>(data), size});
  } catch (const ingot::Error&) {
    // A refusal is a right answer.
  }
  return 0;
}
