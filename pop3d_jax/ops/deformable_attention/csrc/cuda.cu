// Deformable attention with one thread for each chunk of channels. The threads of an item are
// neighbours, so together they read whole rows and never diverge.
#include <cuda_runtime.h>

#include "binding.h"

namespace pop3d {
namespace {

constexpr int kThreadsPerBlock = 256;

struct Work {
  Item item;
  int channel;
};

// A thread past the last chunk gets a view past the last view.
template <int N, typename T>
__device__ Work my_work(const Problem<T>& p) {
  const int64_t thread = int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
  const int chunks = p.channels / N;
  const int64_t row = thread / chunks;
  return {{row / p.heads / p.queries, row / p.heads % p.queries, row % p.heads},
          static_cast<int>(thread % chunks) * N};
}

struct AtomicSink {
  int team;  // How many neighbouring threads share an item: a power of two, up to a warp.

  __device__ void add_number(float* target, float number) const {
    const unsigned lane = threadIdx.x % 32;
    const unsigned members = (0xffffffffu >> (32 - team)) << (lane - lane % team);
    for (int step = team / 2; step > 0; step /= 2) number += __shfl_xor_sync(members, number, step);
    if (lane % team == 0) atomicAdd(target, number);
  }

  template <int N>
  __device__ void add_scaled(float* target, float scale, const float (&lanes)[N]) const {
    if (scale == 0) return;
#if __CUDA_ARCH__ >= 900
    if constexpr (N == 4) {  // Hopper adds four floats in one instruction.
      atomicAdd(reinterpret_cast<float4*>(target),
                make_float4(scale * lanes[0], scale * lanes[1], scale * lanes[2], scale * lanes[3]));
    } else
#endif
      for (int i = 0; i < N; ++i) atomicAdd(target + i, scale * lanes[i]);
  }
};

template <int N, typename T>
__global__ void forward_kernel(const __grid_constant__ Problem<T> p, T* output) {
  const Work work = my_work<N>(p);
  if (work.item.view < p.views) forward<N>(p, work.item, work.channel, output);
}

template <int N, typename T>
__global__ void backward_kernel(const __grid_constant__ Problem<T> p, const T* cotangent,
                                Gradients out) {
  const Work work = my_work<N>(p);
  if (work.item.view >= p.views) return;
  const int chunks = p.channels / N;
  const HeadGradients own{out.values + p.first_value(work.item), p.stride(), out.positions,
                          out.weights};
  backward<N>(p, work.item, work.channel, cotangent, own, AtomicSink{min(chunks & -chunks, 32)});
}

template <typename T>
unsigned blocks_for(const Problem<T>& p, int width) {
  return p.views * p.queries * p.heads * (p.channels / width) / kThreadsPerBlock + 1;
}

ffi::Error last_error() {
  const cudaError_t error = cudaGetLastError();
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

template <typename T>
void launch_forward(cudaStream_t stream, const Problem<T>& p, void* output) {
  with_chunks<8, 4, 1>(p.channels, [&](auto width) {
    forward_kernel<decltype(width)::value>
        <<<blocks_for(p, width), kThreadsPerBlock, 0, stream>>>(p, static_cast<T*>(output));
  });
}

template <typename T>
void launch_backward(cudaStream_t stream, const Problem<T>& p, const void* cotangent,
                     Gradients out) {
  with_chunks<4, 1>(p.channels, [&](auto width) {
    backward_kernel<decltype(width)::value><<<blocks_for(p, width), kThreadsPerBlock, 0, stream>>>(
        p, static_cast<const T*>(cotangent), out);
  });
}

ffi::Error Forward(cudaStream_t stream, Shapes shapes, ffi::AnyBuffer values, Floats positions,
                   Floats weights, Counts counts, ffi::Result<ffi::AnyBuffer> output) {
  with_problem(values, positions, weights, counts, shapes,
               [&](auto p) { launch_forward(stream, p, output->untyped_data()); });
  return last_error();
}

ffi::Error Backward(cudaStream_t stream, Shapes shapes, ffi::AnyBuffer values, Floats positions,
                    Floats weights, Counts counts, ffi::AnyBuffer cotangent,
                    ffi::Result<Floats> d_values, ffi::Result<Floats> d_positions,
                    ffi::Result<Floats> d_weights) {
  for (Floats buffer : {*d_values, *d_positions, *d_weights}) {
    cudaMemsetAsync(buffer.typed_data(), 0, buffer.size_bytes(), stream);
  }
  const Gradients out{d_values->typed_data(), d_positions->typed_data(), d_weights->typed_data()};
  with_problem(values, positions, weights, counts, shapes,
               [&](auto p) { launch_backward(stream, p, cotangent.untyped_data(), out); });
  return last_error();
}

}  // namespace

POP3D_EXPORT(ffi::PlatformStream<cudaStream_t>);

}  // namespace pop3d
