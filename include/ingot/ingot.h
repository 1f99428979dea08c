#pragma once

#include <ingot/benchmark.h>
#include <ingot/custom_op.h>
#include <ingot/engine.h>
#include <ingot/error.h>
#include <ingot/log.h>
#include <ingot/options.h>
#include <ingot/quantize.h>
#include <ingot/queue.h>
#include <ingot/tensor.h>
#include <ingot/vision.h>
