#pragma once

#include <stdexcept>

namespace ingot {

/// The base of everything that Ingot throws. The message names what is at fault.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A model or engine file that is missing, damaged, invalid or unsupported.
class ModelError : public Error {
 public:
  using Error::Error;
};

/// An input or output tensor that does not suit the engine, or holds an index out of range.
class InputError : public Error {
 public:
  using Error::Error;
};

/// An option that is unknown or has an unusable value.
class OptionError : public Error {
 public:
  using Error::Error;
};

/// A device that is absent or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// Host or device memory ran out. The process and the engine stay usable.
class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

/// A value did not fit FP16 during an enqueued call, whose outputs must be discarded.
class Overflow : public Error {
 public:
  using Error::Error;
};

}  // namespace ingot
