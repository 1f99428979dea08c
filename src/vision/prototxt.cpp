#include "vision/prototxt.h"

#include <fmt/format.h>
#include <ingot/error.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace ingot::vision {
namespace {

constexpr int kMaxDepth = 32;

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  /// Reads fields up to the message's closing brace, or at depth 0 up to the end.
  void read_fields(TextField& message, int depth) {
    if (depth > kMaxDepth) fail("messages are nested too deeply");
    while (depth == 0 ? !at_end() : !take('}')) {
      if (at_end()) message.fail("is never closed");
      TextField field{.name = word(), .line = line_};
      const bool colon = take(':');
      if (take('{')) {
        read_fields(field, depth + 1);
        message.fields.push_back(field);
      } else if (colon) {
        read_values(field, message);
      } else {
        fail(fmt::format("expected ':' or '{{' after {}", field.name));
      }
      if (!take(',')) take(';');
    }
  }

 private:
  /// A list in brackets stands for the field repeated.
  void read_values(TextField& field, TextField& message) {
    const bool list = take('[');
    do {
      field.value = value();
      message.fields.push_back(field);
    } while (list && take(','));
    if (list && !take(']')) fail("expected ']'");
  }

  bool at_end() {
    while (!rest_.empty() &&
           std::string_view(" \t\r\n#").find(rest_[0]) != std::string_view::npos) {
      line_ += rest_[0] == '\n' ? 1 : 0;
      rest_.remove_prefix(rest_[0] == '#' ? std::min(rest_.find_first_of("\r\n"), rest_.size())
                                          : 1);
    }
    return rest_.empty();
  }

  bool take(char wanted) {
    if (at_end() || rest_[0] != wanted) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string take_until(std::string_view stops) {
    std::string text(rest_.substr(0, rest_.find_first_of(stops)));
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string word() {
    std::string text = take_until(" \t\r\n#:{}[],;\"'");
    if (text.empty()) fail("expected a name or a value");
    return text;
  }

  std::string value() {
    for (const char quote : {'"', '\''}) {
      if (!take(quote)) continue;
      std::string text = take_until(std::string{quote, '\n'});
      if (!rest_.starts_with(quote)) fail("a string is never closed");
      rest_.remove_prefix(1);
      return text;
    }
    return word();
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw ModelError(fmt::format("line {}: {}", line_, problem));
  }

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace

std::vector<const TextField*> TextField::all(std::string_view field) const {
  std::vector<const TextField*> found;
  for (const TextField& candidate : fields) {
    if (candidate.name == field) found.push_back(&candidate);
  }
  return found;
}

const TextField* TextField::find(std::string_view field) const {
  const std::vector<const TextField*> found = all(field);
  if (found.size() > 1) found[1]->fail("is given twice");
  return found.empty() ? nullptr : found[0];
}

const TextField& TextField::require(std::string_view field) const {
  const TextField* found = find(field);
  if (found == nullptr) fail(fmt::format("has no {}", field));
  return *found;
}

double TextField::number() const {
  const char* end = value.data() + value.size() - (value.ends_with('f') ? 1 : 0);
  double result = 0;
  const auto [stop, error] = std::from_chars(value.data(), end, result);
  if (error != std::errc() || stop != end || !std::isfinite(result))
    fail(fmt::format("'{}' is not a number", value));
  return result;
}

void TextField::fail(std::string_view problem) const {
  throw ModelError(fmt::format("line {}: {} {}", line, name, problem));
}

TextField parse_prototxt(std::string_view text) {
  TextField file{.name = "the file"};
  Parser(text).read_fields(file, 0);
  return file;
}

}  // namespace ingot::vision
