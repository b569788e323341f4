// The arithmetic of deformable attention. g++ and nvcc both compile this file, so tests on a CPU
// exercise what a GPU runs.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define POP3D_INLINE __host__ __device__ __forceinline__
#else
#define POP3D_INLINE inline __attribute__((always_inline))
#endif

namespace pop3d {

struct BFloat16 {
  uint16_t bits;
};

POP3D_INLINE float widen(float value) { return value; }

POP3D_INLINE float widen(BFloat16 value) {
  uint32_t bits = uint32_t{value.bits} << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

POP3D_INLINE void narrow(float value, float& out) { out = value; }

// Rounds to the nearest even. A NaN could round to zero, so it is set apart.
POP3D_INLINE void narrow(float value, BFloat16& out) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  out.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// N neighbouring channels, aligned so that one instruction can load several.
template <int N, typename T>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Chunk {
  T lane[N];
};

#ifdef __CUDACC__
template <int N, typename T>
using Loaded = const Chunk<N, T>;  // A copy makes the compiler use one wide load.
#else
template <int N, typename T>
using Loaded = const Chunk<N, T>&;
#endif

template <int N, typename T>
POP3D_INLINE Loaded<N, T> load(const T* first) {
  return *reinterpret_cast<const Chunk<N, T>*>(first);
}

constexpr int kMaxLevels = 8;

struct Level {
  int height, width, first_cell;
};

// One query of one head in one view.
struct Item {
  int64_t view, query, head;
};

template <typename T>
struct Problem {
  const T* values;         // [views, cells, heads, channels]
  const float* positions;  // [views, queries, heads, levels, points, 2]
  const float* weights;    // [views, queries, heads, levels, points]
  const int32_t* counts;   // [views]; later queries are skipped.
  int64_t views, cells, queries;
  int heads, channels, levels, points;
  Level level[kMaxLevels];

  POP3D_INLINE int64_t row(Item item) const {
    return (item.view * queries + item.query) * heads + item.head;
  }

  POP3D_INLINE int64_t stride() const { return int64_t{heads} * channels; }

  POP3D_INLINE int64_t first_value(Item item) const {
    return (item.view * cells * heads + item.head) * channels;
  }
};

// The four cells around a position. Those outside the map repeat an inside one, with weight 0.
struct Corners {
  int64_t cell[4];  // Above left, above right, below left, below right.
  float left, right, above, below;          // The bilinear weights along each axis,
  float d_left, d_right, d_above, d_below;  // and their derivatives.
};

// Calls `visit(sample, corners)` for each of an item's samples that touches its map.
template <typename T, typename Visit>
POP3D_INLINE void for_each_sample(const Problem<T>& p, Item item, Visit visit) {
  if (item.query >= p.counts[item.view]) return;
  int64_t sample = p.row(item) * p.levels * p.points;
  for (int index = 0; index < p.levels; ++index) {
    const Level level = p.level[index];
    for (int point = 0; point < p.points; ++point, ++sample) {
      const float x = p.positions[2 * sample], y = p.positions[2 * sample + 1];
      // Compared as floats: a point beside a camera projects beyond the range of an int.
      if (!(x >= -1 && x < level.width && y >= -1 && y < level.height)) continue;
      const float floor_x = floorf(x), floor_y = floorf(y);
      const int column = floor_x, row = floor_y;
      const bool left = column >= 0, right = column + 1 < level.width;
      const bool above = row >= 0, below = row + 1 < level.height;
      const int64_t x0 = column + !left, x1 = column + right;
      const int64_t y0 = level.first_cell + (row + !above) * level.width;
      const int64_t y1 = level.first_cell + (row + below) * level.width;
      const float across = x - floor_x, down = y - floor_y;
      visit(sample, Corners{
          {y0 + x0, y0 + x1, y1 + x0, y1 + x1},
          left * (1 - across), right * across, above * (1 - down), below * down,
          -float(left), float(right), -float(above), float(below)});
    }
  }
}

// Writes N channels of an item's output, from `channel` on.
template <int N, typename T>
POP3D_INLINE void forward(const Problem<T>& p, Item item, int channel, T* output) {
  const T* values = p.values + p.first_value(item) + channel;
  float sum[N] = {};
  for_each_sample(p, item, [&](int64_t sample, const Corners& at) {
    const float above = p.weights[sample] * at.above, below = p.weights[sample] * at.below;
    const float wa = above * at.left, wb = above * at.right;
    const float wc = below * at.left, wd = below * at.right;
    auto corner = [&](int k) -> Loaded<N, T> { return load<N>(values + at.cell[k] * p.stride()); };
    Loaded<N, T> a = corner(0), b = corner(1), c = corner(2), d = corner(3);
    for (int i = 0; i < N; ++i) {
      sum[i] += wa * widen(a.lane[i]) + wb * widen(b.lane[i]) + wc * widen(c.lane[i]) +
                wd * widen(d.lane[i]);
    }
  });
  auto& out = *reinterpret_cast<Chunk<N, T>*>(output + p.row(item) * p.channels + channel);
  Chunk<N, T> result;
  for (int i = 0; i < N; ++i) narrow(sum[i], result.lane[i]);
  out = result;
}

// Where an item adds its gradients. All are float32, and start at zero.
struct HeadGradients {
  float* values;   // The first cell of the item's view and head,
  int64_t stride;  // and the distance to the next.
  float *positions, *weights;
};

// Adds the share of N channels of an item to the gradients. `Sink` does the adding, since a GPU
// needs atomics where a CPU does not.
template <int N, typename T, typename Sink>
POP3D_INLINE void backward(const Problem<T>& p, Item item, int channel, const T* cotangent,
                           HeadGradients out, Sink sink) {
  const T* values = p.values + p.first_value(item) + channel;
  Loaded<N, T> stored = load<N>(cotangent + p.row(item) * p.channels + channel);
  float g[N];
  for (int i = 0; i < N; ++i) g[i] = widen(stored.lane[i]);

  for_each_sample(p, item, [&](int64_t sample, const Corners& at) {
    auto corner = [&](int k) -> Loaded<N, T> { return load<N>(values + at.cell[k] * p.stride()); };
    Loaded<N, T> a = corner(0), b = corner(1), c = corner(2), d = corner(3);
    float ga = 0, gb = 0, gc = 0, gd = 0;
    for (int i = 0; i < N; ++i) {
      ga += g[i] * widen(a.lane[i]);
      gb += g[i] * widen(b.lane[i]);
      gc += g[i] * widen(c.lane[i]);
      gd += g[i] * widen(d.lane[i]);
    }
    const float weight = p.weights[sample];
    const float top = at.left * ga + at.right * gb, bottom = at.left * gc + at.right * gd;
    const float d_x = at.above * (at.d_left * ga + at.d_right * gb) +
                      at.below * (at.d_left * gc + at.d_right * gd);
    const float d_y = at.d_above * top + at.d_below * bottom;
    sink.add_number(out.positions + 2 * sample, weight * d_x);
    sink.add_number(out.positions + 2 * sample + 1, weight * d_y);
    sink.add_number(out.weights + sample, at.above * top + at.below * bottom);

    float* d_values = out.values + channel;
    sink.add_scaled(d_values + at.cell[0] * out.stride, weight * at.above * at.left, g);
    sink.add_scaled(d_values + at.cell[1] * out.stride, weight * at.above * at.right, g);
    sink.add_scaled(d_values + at.cell[2] * out.stride, weight * at.below * at.left, g);
    sink.add_scaled(d_values + at.cell[3] * out.stride, weight * at.below * at.right, g);
  });
}

}  // namespace pop3d
