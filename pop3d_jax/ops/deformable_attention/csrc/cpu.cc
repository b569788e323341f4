// Deformable attention on XLA's own thread pool.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "binding.h"

namespace pop3d {
namespace {

constexpr int64_t kQueriesPerTask = 1024;

// Runs `work(task)` for each task below `tasks`. The calling thread takes its share too.
template <typename Work>
ffi::Future in_parallel(ffi::ThreadPool pool, int64_t tasks, Work work) {
  const int64_t workers = std::max<int64_t>(std::min(pool.num_threads(), tasks), 1);
  ffi::CountDownPromise finished(workers);
  ffi::Future future(finished);
  auto worker = [=, next = std::make_shared<std::atomic<int64_t>>(0)]() mutable {
    for (int64_t task; (task = next->fetch_add(1)) < tasks;) work(task);
    finished.CountDown();
  };
  for (int64_t index = 1; index < workers; ++index) pool.Schedule(decltype(worker)(worker));
  worker();
  return future;
}

// A large result is fresh memory, and faulting it in 4 KiB at a time would take longer than the sums.
void ask_for_huge_pages(float* data, int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (reinterpret_cast<uintptr_t>(data) + kPage - 1) & -kPage;
  const uintptr_t last = reinterpret_cast<uintptr_t>(data + count) & -kPage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

// One head's rows lie too far apart for the processor to foresee them.
template <typename T>
POP3D_INLINE void prefetch(const T* rows, int64_t row, int64_t length) {
  for (int64_t i = 0; i < length; i += 64 / sizeof(T)) __builtin_prefetch(rows + row * length + i);
}

struct PlainSink {
  POP3D_INLINE void add_number(float* target, float number) const { *target += number; }

  template <int N>
  POP3D_INLINE void add_scaled(float* target, float scale, const float (&lanes)[N]) const {
    for (int i = 0; i < N; ++i) target[i] += scale * lanes[i];
  }
};

template <typename T>
ffi::Future run_forward(ffi::ThreadPool pool, Problem<T> p, void* output) {
  const int64_t blocks = (p.queries + kQueriesPerTask - 1) / kQueriesPerTask;
  return in_parallel(pool, p.views * p.heads * blocks, [=](int64_t task) {
    const int64_t view = task / blocks / p.heads, head = task / blocks % p.heads;
    const int64_t first = task % blocks * kQueriesPerTask, samples = p.levels * p.points;
    with_chunks<32, 8, 4, 1>(p.channels, [&](auto width) {
      for (int64_t query = first; query < std::min(first + kQueriesPerTask, p.queries); ++query) {
        const int64_t soon = p.row({view, std::min(query + 2, p.queries - 1), head});
        prefetch(p.positions, soon, 2 * samples), prefetch(p.weights, soon, samples);
        for (int channel = 0; channel < p.channels; channel += width) {
          forward<width>(p, {view, query, head}, channel, static_cast<T*>(output));
        }
      }
    });
  });
}

// A task owns one head of one view, and so every gradient that it adds to. There are no atomics,
// and the result does not depend on the threads.
template <typename T>
ffi::Future run_backward(ffi::ThreadPool pool, Problem<T> p, const void* cotangent, Gradients out) {
  ask_for_huge_pages(out.values, p.views * p.cells * p.heads * p.channels);
  return in_parallel(pool, p.views * p.heads, [=](int64_t task) {
    const int64_t view = task / p.heads, head = task % p.heads, samples = p.levels * p.points;
    // Between the other heads' rows, this head's would compete for a few sets of the cache.
    thread_local std::vector<float> sums;
    sums.assign(p.cells * p.channels, 0.f);
    const HeadGradients own{sums.data(), p.channels, out.positions, out.weights};
    with_chunks<32, 8, 4, 1>(p.channels, [&](auto width) {
      for (Item item{view, 0, head}; item.query < p.queries; ++item.query) {
        const int64_t soon = p.row({view, std::min(item.query + 2, p.queries - 1), head});
        prefetch(p.positions, soon, 2 * samples), prefetch(out.positions, soon, 2 * samples);
        prefetch(p.weights, soon, samples), prefetch(out.weights, soon, samples);
        prefetch(static_cast<const T*>(cotangent), soon, p.channels);
        std::fill_n(out.positions + 2 * samples * p.row(item), 2 * samples, 0.f);
        std::fill_n(out.weights + samples * p.row(item), samples, 0.f);
        for (int channel = 0; channel < p.channels; channel += width) {
          backward<width>(p, item, channel, static_cast<const T*>(cotangent), own, PlainSink{});
        }
      }
    });
    float* d_values = out.values + p.first_value({view, 0, head});
    for (int64_t cell = 0; cell < p.cells; ++cell) {
      std::copy_n(own.values + cell * p.channels, p.channels, d_values + cell * p.stride());
    }
  });
}

ffi::Future Forward(ffi::ThreadPool pool, Shapes shapes, ffi::AnyBuffer values, Floats positions,
                    Floats weights, Counts counts, ffi::Result<ffi::AnyBuffer> output) {
  return with_problem(values, positions, weights, counts, shapes,
                      [&](auto p) { return run_forward(pool, p, output->untyped_data()); });
}

ffi::Future Backward(ffi::ThreadPool pool, Shapes shapes, ffi::AnyBuffer values, Floats positions,
                     Floats weights, Counts counts, ffi::AnyBuffer cotangent,
                     ffi::Result<Floats> d_values, ffi::Result<Floats> d_positions,
                     ffi::Result<Floats> d_weights) {
  const Gradients out{d_values->typed_data(), d_positions->typed_data(), d_weights->typed_data()};
  return with_problem(values, positions, weights, counts, shapes,
                      [&](auto p) { return run_backward(pool, p, cotangent.untyped_data(), out); });
}

}  // namespace

POP3D_EXPORT(ffi::ThreadPool);

}  // namespace pop3d
