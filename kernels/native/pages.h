// One layer of the paged cache, read as a list of rows.
#pragma once

#include "activations.h"
#include "operands.h"

namespace ascua {

constexpr int kPage = 64;

// Consecutive rows, as they are stored.
template <typename T>
struct Block {
  static constexpr bool kScaled = std::is_same_v<T, Fp8>;
  const T* data;       // [rows, dim]
  const Bf16* scales;  // [rows], if kScaled

  float scale_of(int row) const { return kScaled ? to_float(scales[row]) * kFp8Gain : 1; }
  Floats scales_from(int row) const { return kScaled ? load(scales + row) * kFp8Gain : splat(1.f); }
};

class Pages {
  ffi::AnyBuffer values_, scales_;
  int64_t first_row_;  // of the layer

 public:
  int64_t count, dim;
  int64_t blocks, rows;  // in each page, and in each block

  // If `pooled`, several tokens may share a row.
  explicit Pages(Operands& operands, bool pooled = false) : values_(operands.next()), scales_(operands.next()) {
    const int64_t layer = operands.next_scalar<ffi::S32>();
    const auto shape = values_.dimensions();  // [layers, pages, ..., rows, dim]
    rows = shape.size() >= 4 ? shape[shape.size() - 2] : 0;
    require(rows == kPage || (pooled && rows && kPage % rows == 0), "the pages have the wrong shape");
    require(within(layer, shape[0]), "the layer is out of range");
    count = shape[1], dim = shape.back(), blocks = 1;
    for (size_t axis = 2; axis < shape.size() - 2; ++axis) blocks *= shape[axis];
    first_row_ = layer * count * blocks * rows;
    require(dim % 16 == 0, "cached rows must be a multiple of 16 wide");
    const bool is_fp8 = values_.element_type() == ffi::U8 && scales_.element_type() == ffi::BF16 &&
                        scales_.element_count() * dim == values_.element_count();
    require(is_float(values_) || is_fp8, "pages must be bfloat16, float32, or FP8 with a scale for each row");
  }

  // Calls body with a value of the stored type.
  template <typename Body>
  void with_type(Body body) const {
    switch (values_.element_type()) {
      case ffi::F32: return body(float());
      case ffi::BF16: return body(Bf16());
      default: return body(Fp8());
    }
  }

  template <typename T>
  Block<T> block_from(int64_t row) const {
    row += first_row_;
    const Bf16* scales = Block<T>::kScaled ? scales_.reinterpret_data<Bf16>() + row : nullptr;
    return {values_.reinterpret_data<T>() + row * dim, scales};
  }

  // Writes a row in float32.
  void expand(int64_t row, float* to) const {
    with_type([&](auto type) {
      const auto block = block_from<decltype(type)>(row);
      const float scale = block.scale_of(0);
      for (int64_t at = 0, end = dim; at < end; at += kLanes) store(to + at, load(block.data + at) * scale);
    });
  }
};

}  // namespace ascua
