#include <hwy/base.h>

#include <cstdlib>
#include <string_view>

#include "cpu/narrow/multiplier.h"

#if HWY_ARCH_X86_64
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ingot::cpu::narrow {
namespace {

#if HWY_ARCH_X86_64
/// Linux lends the tile registers only to a process that asks for them.
bool may_use_tiles() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  const char* setting = std::getenv("INGOT_CPU_AMX");
  if (setting != nullptr && std::string_view(setting) == "0") return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Extensions detect() {
  return {.avx_vnni = __builtin_cpu_supports("avxvnni") != 0,
          .avx512_vnni = __builtin_cpu_supports("avx512vnni") != 0,
          .avx512_bf16 = __builtin_cpu_supports("avx512bf16") != 0,
          .avx512_vbmi = __builtin_cpu_supports("avx512vbmi") != 0,
          .amx = __builtin_cpu_supports("amx-int8") && __builtin_cpu_supports("amx-bf16") &&
                 may_use_tiles()};
}
#else
Extensions detect() { return {}; }
#endif

}  // namespace

const Extensions& extensions() {
  static const Extensions found = detect();
  return found;
}

}  // namespace ingot::cpu::narrow
