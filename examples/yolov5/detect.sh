#!/usr/bin/env bash
# Builds a YOLOv5 engine with decoding and NMS attached, and draws what it finds into boxes/:
#   detect.sh yolov5s.onnx PHOTOS
set -euo pipefail

ingot build "$1" -o yolov5.ingot --preprocess yolo --detection-head "$(dirname "$0")/yolov5.prototxt"
ingot detect yolov5.ingot "$2" -o boxes
