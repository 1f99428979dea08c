#include "support/mapped_file.h"

#include <fcntl.h>
#include <ingot/error.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

namespace ingot {

SharedBytes map_file(const std::filesystem::path& path) {
  const auto failure = [&](const std::string& cause) {
    return ModelError("cannot read " + path.string() + ": " + cause);
  };
  const auto last_error = [] { return std::generic_category().message(errno); };

  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) throw failure(last_error());
  const std::unique_ptr<int, void (*)(int*)> closer(&file, [](int* open) { close(*open); });

  struct stat status{};
  if (fstat(file, &status) != 0) throw failure(last_error());
  if (!S_ISREG(status.st_mode)) throw failure("it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};

  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) throw failure(last_error());
  return {{static_cast<const char*>(data), size},
          std::shared_ptr<void>(data, [size](void* mapped) { munmap(mapped, size); })};
}

}  // namespace ingot
