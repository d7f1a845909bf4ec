// Gathers pages and rounds them to FP8 in one pass, as fp8.py's `quantise` does.
#include "../native/activations.h"
#include "../native/operands.h"
#include "../native/parallel.h"

namespace ascua::rounding {

constexpr float kMost = 448;

inline Floats sizes_of(Floats values) { return Floats(Words(values) & 0x7FFFFFFF); }

// To the nearest e4m3, and of two the even one.
inline Ints encode(Floats values) {
  const Floats sizes = sizes_of(values), clipped = sizes < kMost ? sizes : splat(kMost);
  const Words bits = Words(clipped), normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const Words subnormal = Words(clipped + 0x1p14f);  // whose last bit is worth e4m3's least value
  const Words codes = (clipped < 0x1p-6f ? subnormal : normal) | Words(values != values);
  return Ints((codes & 0x7F) | (Words(values) >> 24 & 0x80));
}

template <typename T>
ASCUA_KERNEL void round_rows(const T* from, int64_t rows, int64_t dim, int8_t* codes, Bf16* scales) {
  for (int64_t row = 0; row < rows; ++row) {
    Floats peaks = {};
    for (int64_t at = row * dim; at < (row + 1) * dim; at += kLanes) peaks = max(sizes_of(load(from + at)), peaks);
    const float scale = max(largest(peaks) / kMost, 1e-30f);
    const uint32_t bits = read<uint32_t>(&scale);
    scales[row] = Bf16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }
  for (int64_t row = 0; row < rows; ++row) {
    const float scale = to_float(scales[row]);
    for (int64_t at = row * dim; at < (row + 1) * dim; at += kLanes) {
      store_low_bytes(codes + at, encode(load(from + at) / scale));
    }
  }
}

void round_pages(ffi::ThreadPool& threads, Operands operands) {
  const auto values = operands.next();  // [layers, pages, ..., rows, dim]
  const auto pages = operands.next<ffi::BufferR1<ffi::S32>>();
  const auto codes = operands.next_result(), scales = operands.next_result();
  const auto shape = values.dimensions();
  require(is_float(values) && shape.size() >= 4 && shape.back() % 16 == 0, "the pages have the wrong type or shape");
  const int64_t count = pages.element_count(), dim = shape.back(), rows = shape[shape.size() - 2];
  const int64_t blocks = values.element_count() / (shape[0] * shape[1] * rows * dim);  // in each page
  for (int64_t at = 0; at < count; ++at) require(within(pages.typed_data()[at], shape[1]), "a page is out of range");

  parallel_for(threads, shape[0] * count * blocks, [&](int64_t task) {
    const int64_t page = task / blocks / count * shape[1] + pages.typed_data()[task / blocks % count];
    const auto round = [&](const auto* from) {
      round_rows(from + (page * blocks + task % blocks) * rows * dim, rows, dim,
                 codes.reinterpret_data<int8_t>() + task * rows * dim, scales.reinterpret_data<Bf16>() + task * rows);
    };
    values.element_type() == ffi::F32 ? round(values.typed_data<float>()) : round(values.reinterpret_data<Bf16>());
  });
}

}  // namespace ascua::rounding
