// The block's dynamic shared memory.
#pragma once

#include "types.cuh"

extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}
