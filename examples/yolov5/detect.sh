#!/usr/bin/env bash
# Builds an 8-bit YOLOv5 engine with decoding and NMS attached, and draws what it finds into boxes/:
#   detect.sh yolov5s.onnx CALIBRATION_FOLDER PHOTOS
set -euo pipefail

ingot build "$1" -o yolov5.ingot --precision int8 --calibration "$2" \
  --preprocess yolo --detection-head "$(dirname "$0")/yolov5.prototxt"
ingot detect yolov5.ingot "$3" -o boxes
