// Grouped matmul on weights in panels of 16 outputs, as cpu.py arranges them.
//
// Each lane sums one output in order of K, whatever the tile, so a row's result does not depend on the other rows.
#include <cmath>
#include <optional>
#include <vector>

#include "../native/activations.h"
#include "../native/parallel.h"
#include "../native/vectors.h"

namespace ascua::matmul {

constexpr int64_t kPanel = 16, kFp8Block = 128, kGroup = 32;
constexpr int64_t kTaskOutputs = 64, kTaskRows = 60;  // a task's weights and rows stay in the L2 cache

// The arrays of a Weights. Those that it lacks are empty.
struct Stacks {
  ffi::AnyBuffer values, scales, gains;

  bool has_gains() const { return gains.element_count(); }
};

// One matrix, or its scales: [panels, depth, kPanel].
template <typename T>
struct Panels {
  const T* data;
  int64_t count, depth;

  Panels(const ffi::AnyBuffer& stack, int64_t matrix) : count(stack.dimensions()[2]), depth(stack.dimensions()[3]) {
    data = static_cast<const T*>(stack.untyped_data()) + matrix * count * depth * kPanel;
  }

  // The panels from this output on.
  Panels from(int64_t output) const {
    Panels rest = *this;
    rest.data += output * depth;
    return rest;
  }

  // Where the outputs from vector * kLanes on lie, at depth k.
  const T* at(int vector, int64_t k) const {
    return data + k * kPanel + vector * kLanes / kPanel * depth * kPanel + vector * kLanes % kPanel;
  }

  // Asks for the same place in the next tile: the CPU's own prefetcher starts afresh on every page.
  template <int Vectors>
  void prefetch(int64_t k) const {
    ASCUA_UNROLL for (int vector = 0; vector < Vectors; vector += kPanel / kLanes) {
      __builtin_prefetch(at(Vectors + vector, k), 0, 2);
    }
  }
};

// Each matrix type below multiplies Rows rows of its Input type by the Vectors vectors of outputs from `first` on.
// A tile has up to kMostRows rows, and is made wider than one panel while it holds no more than kMostSums vectors.

// Plain or FP8 weights.
template <typename T>
struct FloatMatrix {
  using Input = float;
  static constexpr int kMostRows = 6, kMostSums = kRegisters - 8;
  static constexpr bool kScaled = std::is_same_v<T, Fp8>;

  Panels<T> values;
  std::optional<Panels<float>> scales;

  FloatMatrix(const Stacks& stacks, int64_t matrix) : values(stacks.values, matrix) {
    if (kScaled) scales.emplace(stacks.scales, matrix);
  }

  template <int Rows, int Vectors>
  ASCUA_KERNEL void multiply(const float* rows, int64_t first, Tile<Rows, Vectors>& total) const {
    constexpr int kLineDepth = kCacheLine / (kPanel * sizeof(T));
    const Panels<T> weights = values.from(first);
    const int64_t depth = weights.depth;
    for (int64_t start = 0; start < depth; start += kFp8Block) {
      Tile<Rows, Vectors> block;
      for (int64_t line = start, end = std::min(start + kFp8Block, depth); line < end; line += kLineDepth) {
        weights.template prefetch<Vectors>(line);
        ASCUA_UNROLL for (int step = 0; step < kLineDepth; ++step) {
          block.add([&](int row) { return rows[row * depth + line + step]; },
                    [&](int vector) { return load(weights.at(vector, line + step)); });
        }
      }
      total.each([&](int row, int vector, Floats& sum) {
        const Floats scale = kScaled ? load(scales->from(first).at(vector, start / kFp8Block)) * kFp8Gain : splat(1.f);
        sum = fma(block.sums[row][vector], scale, sum);
      });
    }
  }
};

// The four-bit formats. A weight is (offset(its nibble) - kOffset) * kUnit * load(its scale), and then times its
// output's gain, if there are gains. kParts scales span kGroup columns.
struct Int4 {
  using Scale = Bf16;
  static constexpr int kOffset = 8, kParts = 1;
  static constexpr float kUnit = 1;
  static Words offset(Words nibbles) { return nibbles; }
};

struct Mxfp4 {
  using Scale = Exponent;
  static constexpr int kOffset = kE2m1Offset, kParts = 1;
  static constexpr float kUnit = 0.5;
  static Words offset(Words nibbles) { return offset_e2m1(nibbles); }
};

struct Nvfp4 : Mxfp4 {
  using Scale = Fp8;
  static constexpr int kParts = 2;
  static constexpr float kUnit = 0.5 * kFp8Gain;
};

template <typename Format>
struct NibbleWeights {
  static constexpr int kParts = Format::kParts, kPartColumns = kGroup / kParts;

  Panels<uint32_t> all_words;  // of eight weights each
  Panels<typename Format::Scale> all_scales;
  std::optional<Panels<float>> gains;

  NibbleWeights(const Stacks& stacks, int64_t matrix)
      : all_words(stacks.values, matrix), all_scales(stacks.scales, matrix) {
    if (stacks.has_gains()) gains.emplace(stacks.gains, matrix);
  }

  template <int Rows, int Vectors>
  void finish(int64_t first, Tile<Rows, Vectors>& total) const {
    total.each([&](int, int vector, Floats& sum) {
      sum *= Format::kUnit;
      if (std::is_same_v<Format, Nvfp4>) sum *= load(gains->from(first).at(vector, 0));
    });
  }
};

// Four-bit weights for float32 rows, which must not be rounded.
template <typename Format>
struct ExactNibbleMatrix : NibbleWeights<Format> {
  using NibbleWeights<Format>::NibbleWeights, NibbleWeights<Format>::kPartColumns;
  using Input = float;
  static constexpr int kMostRows = 6, kMostSums = kRegisters - 8;

  template <int Rows, int Vectors>
  ASCUA_KERNEL void multiply(const float* rows, int64_t first, Tile<Rows, Vectors>& total) const {
    const auto words = this->all_words.from(first);
    const auto scales = this->all_scales.from(first);
    for (int64_t part = 0; part < scales.depth; ++part) {
      Tile<Rows, Vectors> block;
      for (int64_t k = part * kPartColumns; k < (part + 1) * kPartColumns; ++k) {
        block.add([&](int row) { return rows[row * scales.depth * kPartColumns + k]; },
                  [&](int vector) {
                    const Words nibbles = read<Words>(words.at(vector, k / 8)) >> int(k % 8 * 4) & 15;
                    return to_floats(Ints(Format::offset(nibbles) & 255) - Format::kOffset);
                  });
      }
      total.each([&](int row, int vector, Floats& sum) {
        sum = fma(block.sums[row][vector], load(scales.at(vector, part)), sum);
      });
    }
    this->finish(first, total);
  }
};

// 32 values of a row in int8. Even columns meet the low halves of the weights' bytes, and odd ones the high halves.
template <typename Format>
struct Int8Group {
  int8_t bytes[2][kGroup / 2];
  float scale;
  int32_t starts[Format::kParts];  // from dot_start; they take away what the weights' offset adds
};

// Four-bit weights for rows rounded to int8.
template <typename Format>
struct NibbleMatrix : NibbleWeights<Format> {
  using NibbleWeights<Format>::NibbleWeights, NibbleWeights<Format>::kParts;
  using Input = Int8Group<Format>;
  static constexpr int kMostRows = 5, kMostSums = kRegisters - 16;

  template <int Rows, int Vectors>
  ASCUA_KERNEL void multiply(const Input* rows, int64_t first, Tile<Rows, Vectors>& total) const {
    constexpr int kWords = 4 / kParts;  // of a part
    const auto words = this->all_words.from(first);
    const auto scales = this->all_scales.from(first);
    const int64_t groups = scales.depth / kParts;
    Tile<Rows, Vectors> sums;  // apart from `total`, which might be the rows for all that the compiler knows
    for (int64_t part = 0; part < scales.depth; ++part) {
      const Input* inputs = rows + part / kParts;
      const int within = part % kParts;
      Ints dots[Rows][Vectors];
      total.each([&](int row, int vector, Floats&) {
        dots[row][vector] = splat_bits(inputs[row * groups].starts + within);
      });
      scales.template prefetch<Vectors>(part);
      ASCUA_UNROLL for (int word = 0; word < kWords; ++word) {
        words.template prefetch<Vectors>(part * kWords + word);
        ASCUA_UNROLL for (int half = 0; half < 2; ++half) {
          Words weights[Vectors];
          ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
            const Words packed = read<Words>(words.at(vector, part * kWords + word));
            weights[vector] = Format::offset(packed >> 4 * half & 0x0F0F0F0F);
          }
          ASCUA_UNROLL for (int row = 0; row < Rows; ++row) {
            const Ints bytes = splat_bits(inputs[row * groups].bytes[half] + 4 * (within * kWords + word));
            ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) {
              dots[row][vector] = dot_add(dots[row][vector], weights[vector], bytes);
            }
          }
        }
      }
      Floats of_weights[Vectors];
      ASCUA_UNROLL for (int vector = 0; vector < Vectors; ++vector) of_weights[vector] = load(scales.at(vector, part));
      sums.each([&](int row, int vector, Floats& sum) {
        sum = fma(to_floats(dot_finish(dots[row][vector])), of_weights[vector] * inputs[row * groups].scale, sum);
      });
    }
    this->finish(first, sums);
    total = sums;
  }
};

inline void convert(const Bf16* from, int64_t count, float* to) {
  for (int64_t index = 0; index < count; index += kLanes) store(to + index, load(from + index));
}

template <typename Format>
ASCUA_KERNEL void convert(const Bf16* from, int64_t count, Int8Group<Format>* to) {
  constexpr int kVectors = kGroup / 2 / kLanes;
  for (const Bf16* end = from + count; from < end; from += kGroup, ++to) {
    Tile<2, kVectors> values;
    Floats peaks = {}, totals[4] = {};  // by part, and by the pair of bytes in a dot_add
    values.each([&](int odd, int vector, Floats& value) {
      const Words pairs = read<Words>(from + 2 * vector * kLanes);
      value = Floats(odd ? pairs & 0xFFFF0000 : pairs << 16);
      peaks = max(peaks, max(value, -value));
    });
    const float peak = std::max(largest(peaks), 1e-30f), gain = 127 / peak;
    values.each([&](int odd, int vector, Floats& value) {
      const Floats rounded = fma(value, splat(gain), splat(kRounder));
      store_low_bytes(to->bytes[odd] + vector * kLanes, Ints(rounded));
      const Ints byte = lane_numbers() + vector * kLanes, owner = byte * Format::kParts / 16 * 2 + byte / 2 % 2;
      ASCUA_UNROLL for (int index = 0; index < 2 * Format::kParts; ++index) {
        totals[index] += owner == index ? rounded - kRounder : Floats{};
      }
    });
    const Quad excess = sum_each(totals[0], totals[1], totals[2], totals[3]) * float(Format::kOffset);
    const bool is_nan = std::isnan(excess[0] + excess[1] + excess[2] + excess[3]);
    to->scale = is_nan ? NAN : peak / 127;  // rounding must not hide a NaN in the row
    for (int part = 0; part < Format::kParts; ++part) {
      to->starts[part] = is_nan ? 0 : dot_start(-excess[2 * part], -excess[2 * part + 1]);
    }
  }
}

// Up to kTaskRows rows of one group.
struct RowBlock {
  int64_t matrix, first, end;
};

struct Call {
  ffi::ThreadPool& pool;
  Stacks stacks;
  ffi::AnyBuffer rows, out, scratch;
  std::vector<RowBlock> blocks;

  template <typename Format>
  void run_nibbles() const {
    rows.element_type() == ffi::F32 ? run<ExactNibbleMatrix<Format>>() : run<NibbleMatrix<Format>>();
  }

  template <typename Matrix>
  void run() const {
    using Input = typename Matrix::Input;
    const int64_t strips = ceil_div(out.dimensions()[1], kTaskOutputs), depth = rows.dimensions()[1];
    const int64_t stride = std::is_same_v<Input, float> ? depth : depth / kGroup;
    const Input* inputs = prepare<Input>(stride);
    parallel_for(pool, blocks.size() * strips, [&](int64_t task) {
      const RowBlock& block = blocks[task / strips];
      const Matrix matrix(stacks, block.matrix);
      // Tiles of nearly equal height: a last one of a single row would unpack all the weights for little.
      for (int64_t row = block.first, tiles = ceil_div(block.end - row, Matrix::kMostRows); tiles > 0; --tiles) {
        with_constant<Matrix::kMostRows>(ceil_div(block.end - row, tiles), [&](auto height) {
          multiply_strip<height>(matrix, inputs + row * stride, row, task % strips * kTaskOutputs);
          row += height;
        });
      }
    });
  }

  // The rows as Input: float32 ones as they are, and bf16 ones converted into the scratch buffer.
  template <typename Input>
  const Input* prepare(int64_t stride) const {
    if (rows.element_type() == ffi::F32) return static_cast<const Input*>(rows.untyped_data());
    constexpr int64_t kRun = 16;
    const int64_t used = blocks.back().end, depth = rows.dimensions()[1];
    Input* inputs = static_cast<Input*>(scratch.untyped_data());
    parallel_for(pool, ceil_div(used, kRun), [&](int64_t task) {
      const int64_t row = task * kRun;
      convert(rows.reinterpret_data<Bf16>() + row * depth, std::min(kRun, used - row) * depth, inputs + row * stride);
    });
    return inputs;
  }

  // Covers a task's outputs with the widest tiles that fit the registers, or panel by panel where N ends.
  template <int Rows, typename Matrix>
  void multiply_strip(const Matrix& matrix, const typename Matrix::Input* inputs, int64_t row, int64_t first) const {
    constexpr int kNarrow = kPanel / kLanes, kFit = Matrix::kMostSums / (Rows * kNarrow);
    constexpr int kWide = kNarrow * (kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1);
    const int64_t end = std::min(first + kTaskOutputs, out.dimensions()[1]);
    for (; first + kWide * kLanes <= end; first += kWide * kLanes) multiply<Rows, kWide>(matrix, inputs, row, first);
    for (; first < end; first += kPanel) multiply<Rows, kNarrow>(matrix, inputs, row, first);
  }

  template <int Rows, int Vectors, typename Matrix>
  void multiply(const Matrix& matrix, const typename Matrix::Input* inputs, int64_t first_row, int64_t first) const {
    Tile<Rows, Vectors> tile;
    matrix.multiply(inputs, first, tile);
    for (int row = 0; row < Rows; ++row) {
      const int64_t start = (first_row + row) * out.dimensions()[1] + first;
      for (int vector = 0; vector < Vectors; ++vector) store(out, start + vector * kLanes, tile.sums[row][vector]);
    }
  }
};

inline ffi::Error grouped_matmul(ffi::ThreadPool pool, ffi::AnyBuffer rows, ffi::AnyBuffer values,
                                 ffi::AnyBuffer scales, ffi::AnyBuffer gains, ffi::BufferR0<ffi::S32> layer_index,
                                 ffi::BufferR1<ffi::S32> group_sizes, ffi::Result<ffi::AnyBuffer> out,
                                 ffi::Result<ffi::AnyBuffer> scratch) {
  const auto shape = values.dimensions();
  const int64_t layer = *layer_index.typed_data(), groups = group_sizes.element_count();
  const int64_t packing = values.element_type() == ffi::U32 ? 8 : 1, depth = rows.dimensions()[1];
  if (!is_float(rows) || !is_float(*out)) return ffi::Error::InvalidArgument("rows must be bfloat16 or float32");
  if (shape.size() != 5 || shape[1] != groups || shape[3] * packing != depth || depth % kGroup) {
    return ffi::Error::InvalidArgument("the weights are not arranged, or do not match the rows and groups");
  }
  if (layer < 0 || layer >= shape[0]) return ffi::Error::InvalidArgument("the layer is out of range");

  Call call{pool, {values, scales, gains}, rows, *out, *scratch, {}};
  for (int64_t group = 0, row = 0; group < groups; ++group) {
    const int64_t end = row + group_sizes.typed_data()[group];
    if (end < row || end > rows.dimensions()[0]) return ffi::Error::InvalidArgument("the groups do not fit the rows");
    for (; row < end; row = call.blocks.back().end) {
      call.blocks.push_back({layer * groups + group, row, std::min(row + kTaskRows, end)});
    }
  }
  if (call.blocks.empty()) return ffi::Error::Success();

  switch (values.element_type()) {
    case ffi::F32: call.run<FloatMatrix<float>>(); break;
    case ffi::BF16: call.run<FloatMatrix<Bf16>>(); break;
    case ffi::U8: call.run<FloatMatrix<Fp8>>(); break;
    case ffi::U32:
      if (scales.element_type() == ffi::BF16) call.run_nibbles<Int4>();
      else if (call.stacks.has_gains()) call.run_nibbles<Nvfp4>();
      else call.run_nibbles<Mxfp4>();
      break;
    default: return ffi::Error::InvalidArgument("plain weights must be bfloat16 or float32");
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kHandler, grouped_matmul,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>());

}  // namespace ascua::matmul
