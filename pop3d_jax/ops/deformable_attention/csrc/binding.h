// From XLA's buffers to a `Problem`. The Python side has checked types and shapes.
#pragma once

#include <type_traits>

#include "sampling.h"
#include "xla/ffi/api/ffi.h"

namespace pop3d {

namespace ffi = xla::ffi;

using Floats = ffi::Buffer<ffi::F32>;
using Counts = ffi::Buffer<ffi::S32>;
using Shapes = ffi::Span<const int32_t>;  // Height, width, height, width, ...

struct Gradients {
  float *values, *positions, *weights;
};

// Calls `run(problem)` for the type of `values`. All leading axes count as views, which is how
// `jax.vmap` reaches the kernel.
template <typename Run>
auto with_problem(ffi::AnyBuffer values, Floats positions, Floats weights, Counts counts,
                  Shapes shapes, Run run) {
  auto from_end = [](auto buffer, size_t axis) {
    return buffer.dimensions()[buffer.dimensions().size() - axis];
  };
  auto describe = [&](auto* data) {
    Problem<std::remove_pointer_t<decltype(data)>> p{
        data, positions.typed_data(), weights.typed_data(), counts.typed_data()};
    p.views = counts.element_count();
    p.cells = from_end(values, 3), p.heads = from_end(values, 2), p.channels = from_end(values, 1);
    p.queries = from_end(weights, 4), p.levels = from_end(weights, 2);
    p.points = from_end(weights, 1);
    for (int index = 0, first_cell = 0; index < p.levels; ++index) {
      p.level[index] = {shapes[2 * index], shapes[2 * index + 1], first_cell};
      first_cell += shapes[2 * index] * shapes[2 * index + 1];
    }
    return p;
  };
  return values.element_type() == ffi::BF16
             ? run(describe(static_cast<BFloat16*>(values.untyped_data())))
             : run(describe(static_cast<float*>(values.untyped_data())));
}

// Calls `run(width)` with the first of the given chunk widths that divides `channels`.
template <int First, int... Rest, typename Run>
void with_chunks(int channels, Run run) {
  if constexpr (sizeof...(Rest) > 0) {
    if (channels % First) return with_chunks<Rest...>(channels, run);
  }
  run(std::integral_constant<int, First>{});
}

// Exports `Forward` and `Backward`. Their first parameter comes from XLA's `Context`.
#define POP3D_INPUTS(Context)      \
  ffi::Ffi::Bind()                 \
      .Ctx<Context>()              \
      .Attr<Shapes>("shapes")      \
      .Arg<ffi::AnyBuffer>()       \
      .Arg<Floats>()               \
      .Arg<Floats>()               \
      .Arg<Counts>()
#define POP3D_EXPORT(Context)                                                                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(pop3d_forward, Forward,                                        \
                                POP3D_INPUTS(Context).Ret<ffi::AnyBuffer>());                  \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                               \
      pop3d_backward, Backward,                                                                \
      POP3D_INPUTS(Context).Arg<ffi::AnyBuffer>().Ret<Floats>().Ret<Floats>().Ret<Floats>())

}  // namespace pop3d
