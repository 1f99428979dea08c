#pragma once

#include "runtime/program.h"

/// The input shapes that an engine is built for.
namespace ingot::runtime {

/// Applies `--shape` to the model's declared inputs. Throws OptionError.
void fix_shapes(onnx::Model& model, const NamedShapes& shapes);

/// The given shapes, and for the other inputs their `usual` ones, with axes of the same name
/// following the given ones. Throws InputError if that leaves a shape open.
InputShapes complete_shapes(std::span<const TensorInfo> inputs, const NamedShapes& given,
                            const std::optional<InputShapes>& usual);

/// Fills in the outputs and the shapes of `settings`. `sample` has the shapes of real inputs, if
/// any are known. Throws ModelError if the model is invalid for shapes that it must take.
void settle_shapes(const onnx::Importer& importer, const BuildOptions& options,
                   const std::optional<InputShapes>& sample, Settings& settings);

}  // namespace ingot::runtime
