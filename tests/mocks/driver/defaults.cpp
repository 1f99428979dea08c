// Each function that driver.cpp leaves out succeeds, and does nothing.

#include "cuda/driver.h"

#define INGOT_QUOTE(name) #name
#define INGOT_SUCCEED(name)                                  \
  [[gnu::weak]] int succeed_##name() asm(INGOT_QUOTE(name)); \
  int succeed_##name() { return CUDA_SUCCESS; }

INGOT_DRIVER_FUNCTIONS(INGOT_SUCCEED)
