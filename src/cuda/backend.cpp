#include "cuda/backend.h"

#include <ingot/error.h>

namespace ingot::cuda {

Survey survey() { return {{}, "this build has no CUDA back end"}; }

std::shared_ptr<plan::Backend> make_backend(plan::BackendOptions /*options*/) {
  throw DeviceError(survey().problem);
}

}  // namespace ingot::cuda
