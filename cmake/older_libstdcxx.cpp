// The few symbols that GCC 14's code takes from a libstdc++ newer than GCC 12's. With them linked
// in, Ingot can use the system's copy, which NumPy or PyTorch may have loaded already. Two copies
// in one process share their locale's state, and crash. scripts/relocate.py checks that none is
// missing.

#include <cxxabi.h>

#include <exception>
#include <iostream>
#include <string>

template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);

extern "C" void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

// <iostream> now refers to this function, where it used to make the object below.
namespace std {
void ios_base_library_init() {}
}  // namespace std
static const std::ios_base::Init kStreams;
