#pragma once

namespace ingot::vision {

constexpr int kGlyphWidth = 5;
constexpr int kGlyphHeight = 7;

/// A bitmap font of capitals, digits and a few signs. Any other character is a question mark.
bool glyph_covers(char character, int x, int y);

}  // namespace ingot::vision
