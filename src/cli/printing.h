#pragma once

#include "runtime/reports.h"

/// The commands' results as text for people, on standard output.
namespace ingot::cli {

void print(const runtime::Inspection& inspection);
void print(const runtime::Verification& verification);
void print(const Benchmark& benchmark);
void print(std::span<const DeviceInfo> devices);

}  // namespace ingot::cli
