#include <gtest/gtest.h>
#include <ingot/error.h>

#include "vision/yolo_head.h"

namespace ingot::vision {
namespace {

constexpr std::string_view kHead = R"(# A comment { with a brace.
tidl_yolo {
  yolo_param: { input: "a # b"; anchor_width: [8, 9.5f] anchor_height: 4 anchor_height: 5e0 }
  detection_output_param {
    num_classes: 2, code_type: CODE_TYPE_YOLO_X
    nms_param { nms_threshold: 0.5 top_k: 7 }
    keep_top_k: 3
    confidence_threshold: .125
  }
})";

std::string error_after_replacing(std::string_view old_text, std::string_view new_text) {
  std::string text(kHead);
  try {
    parse_yolo_head(text.replace(text.find(old_text), old_text.size(), new_text));
  } catch (const ModelError& error) {
    return error.what();
  }
  return "no error";
}

TEST(YoloHead, ReadsEveryFormOfField) {
  const YoloHead head = parse_yolo_head(kHead);
  ASSERT_EQ(head.levels.size(), 1);
  EXPECT_EQ(head.levels[0].tensor, "a # b");
  EXPECT_EQ(head.levels[0].anchors, (std::vector<float>{8, 4, 9.5, 5}));
  EXPECT_EQ(head.code, YoloHead::Code::YoloX);
  EXPECT_EQ(head.top_k, 7);
  EXPECT_EQ(head.keep_top_k, 3);
  EXPECT_EQ(head.confidence_threshold, 0.125F);
}

TEST(YoloHead, NamesTheLineAndFieldAtFault) {
  EXPECT_EQ(error_after_replacing("keep_top_k: 3", "keep_top_k: 3.5"),
            "line 7: keep_top_k must be a whole number from 1 to 1000000");
  EXPECT_EQ(error_after_replacing("keep_top_k: 3", ""),
            "line 4: detection_output_param has no keep_top_k");
  EXPECT_EQ(error_after_replacing("top_k: 7", "eta: 1"),
            "line 6: eta is not supported in nms_param");
  EXPECT_EQ(error_after_replacing("top_k: 7", "top_k: 7 top_k: 8"), "line 6: top_k is given twice");
  EXPECT_EQ(error_after_replacing("0.5", "half"), "line 6: nms_threshold 'half' is not a number");
  EXPECT_TRUE(error_after_replacing("YOLO_X", "DIST_OFFSET")
                  .starts_with("line 5: code_type CODE_TYPE_DIST_OFFSET is not supported"));
}

TEST(YoloHead, RefusesEveryTruncation) {
  for (size_t size = 0; size < kHead.size(); ++size) {
    EXPECT_THROW(parse_yolo_head(kHead.substr(0, size)), ModelError) << size;
  }
}

}  // namespace
}  // namespace ingot::vision
