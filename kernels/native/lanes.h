// Matrices with a lane for each query, so that their products with cached rows are register tiles.
#pragma once

#include <vector>

#include "pages.h"

namespace ascua {

// Zeros, aligned for vectors.
class FloatArray {
 public:
  explicit FloatArray(int64_t size) : vectors_(ceil_div(size, kLanes)) {}
  float* from(int64_t index) { return reinterpret_cast<float*>(vectors_.data()) + index; }
  const float* from(int64_t index) const { return reinterpret_cast<const float*>(vectors_.data()) + index; }

 private:
  std::vector<Floats> vectors_;
};

// A tile is one or two vectors of queries wide. With fewer than eight sums it would wait on their latency.
template <int Vectors>
constexpr int kTileRows = Vectors == 1 ? 8 : kRegisters / 4;

// [queries, dim], stored as [vectors, dim, kLanes]. Lanes without a query hold 0.
class Lanes {
 public:
  const int64_t vectors, dim;

  Lanes(int64_t queries, int64_t dim)
      : vectors(ceil_div(queries, kLanes)), dim(dim), values_(vectors * dim * kLanes) {}

  float* column(int64_t vector, int64_t at) { return values_.from((vector * dim + at) * kLanes); }
  const float* column(int64_t vector, int64_t at) const { return values_.from((vector * dim + at) * kLanes); }

  // Sets a query to `gain` times a row of `in`, which is [rows, dim].
  void read_query(int query, const ffi::AnyBuffer& in, int64_t row, float gain) {
    for (int64_t at = 0; at < dim; at += kLanes) {
      const Floats values = load(in, row * dim + at) * gain;
      float* to = column(query / kLanes, at) + query % kLanes;
      ASCUA_UNROLL for (int lane = 0; lane < kLanes; ++lane) to[lane * kLanes] = values[lane];
    }
  }

  void write_query(int query, const ffi::AnyBuffer& out, int64_t row, float gain) const {
    for (int64_t at = 0; at < dim; at += kLanes) {
      Floats values = {};
      const float* from = column(query / kLanes, at) + query % kLanes;
      ASCUA_UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[lane * kLanes];
      store(out, row * dim + at, values * gain);
    }
  }

  // Calls body(first vector, vectors as a constant) for each band of queries that is a tile wide.
  template <typename Body>
  void each_band(Body body) const {
    for (int first = 0; first < vectors; first += 2) {
      with_constant<2>(vectors - first, [&](auto width) { body(first, width); });
    }
  }

  // A band's dot products with the first `tokens` of keys [kPage, dim]. The last tile may read and write further.
  template <int Vectors>
  ASCUA_KERNEL void multiply(int first, const float* keys, int tokens, Floats (&products)[kPage][Vectors]) const {
    for (int token = 0; token < tokens; token += kTileRows<Vectors>) {
      Tile<kTileRows<Vectors>, Vectors> tile;
      for (int64_t at = 0; at < dim; ++at) {
        tile.add([&](int key) { return keys[(token + key) * dim + at]; },
                 [&](int vector) { return load(column(first + vector, at)); });
      }
      tile.each([&](int key, int vector, Floats& product) { products[token + key][vector] = product; });
    }
  }

 private:
  FloatArray values_;
};

}  // namespace ascua
