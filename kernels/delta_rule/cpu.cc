// The delta rule, a row at a time. A task is one head of one run.
#include <cmath>

#include "../native/lanes.h"
#include "../native/operands.h"
#include "../native/parallel.h"

namespace ascua::delta {

constexpr int kRows = 16;  // that pass over a band of the state while it is in the nearest cache
constexpr int kBand = 4;   // values, whose sums over the keys finish together
constexpr float kEps = 1e-6f, kLog2E = 1.44269504f;

struct Rows {
  ffi::AnyBuffer queries, keys, values, log_decays;  // [rows, heads, padded]
  const float* betas;
  ffi::AnyBuffer out;
};

class Head {
 public:
  Head(const Rows& rows, int64_t head, int64_t dim)
      : rows_(rows), head_(head), dim_(dim), heads_(rows.keys.dimensions()[1]), padded_(rows.keys.dimensions()[2]),
        state_(padded_ * padded_), queries_(kRows * padded_), keys_(kRows * padded_), values_(kRows * padded_),
        decays_(kRows * padded_) {}

  void read_state(const float* from, int64_t width) {
    for (int64_t at = 0; at < dim_; ++at) std::copy_n(from + at * width, dim_, state_.from(at * padded_));
  }

  void write_state(float* to, int64_t width) const {
    for (int64_t at = 0; at < dim_; ++at) std::copy_n(state_.from(at * padded_), dim_, to + at * width);
  }

  void advance(int64_t first, int64_t end) {
    for (; first < end; first += kRows) {
      const int count = std::min<int64_t>(kRows, end - first);
      for (int row = 0; row < count; ++row) read_row(row, (first + row) * heads_ + head_);
      for (int64_t value = 0; value < padded_; value += kBand) {
        for (int row = 0; row < count; ++row) add_row(row, value);
      }
      for (int row = 0; row < count; ++row) {
        const int64_t start = ((first + row) * heads_ + head_) * padded_;
        for (int64_t at = 0; at < padded_; at += kLanes) {
          store(rows_.out, start + at, load(values_.from(row * padded_ + at)));
        }
      }
    }
  }

 private:
  void read_row(int row, int64_t index) {
    const int64_t start = index * padded_;
    const auto inverse_length = [&](const ffi::AnyBuffer& in) {
      Floats squares = {};
      for (int64_t at = 0; at < padded_; at += kLanes) squares += load(in, start + at) * load(in, start + at);
      return 1 / std::sqrt(sum(squares) + kEps);
    };
    const float query_gain = inverse_length(rows_.queries) / std::sqrt(float(dim_));
    const float key_gain = inverse_length(rows_.keys);
    for (int64_t at = 0, to = row * padded_; at < padded_; at += kLanes, to += kLanes) {
      store(queries_.from(to), load(rows_.queries, start + at) * query_gain);
      store(keys_.from(to), load(rows_.keys, start + at) * key_gain);
      store(values_.from(to), load(rows_.values, start + at));
      store(decays_.from(to), exp2(load(rows_.log_decays, start + at) * kLog2E));
    }
    betas_[row] = rows_.betas[index];
  }

  // The row's results take the place of its values.
  ASCUA_KERNEL void add_row(int row, int64_t value) {
    const int64_t padded = padded_;
    const float *query = queries_.from(row * padded), *key = keys_.from(row * padded);
    const float* decay = decays_.from(row * padded);
    float *band = state_.from(value * padded), *values = values_.from(row * padded + value);
    Floats held[kBand] = {}, seen[kBand] = {};
    for (int64_t at = 0; at < padded; at += kLanes) {
      const Floats decayed_key = load(key + at) * load(decay + at);
      ASCUA_UNROLL for (int i = 0; i < kBand; ++i) held[i] = fma(load(band + i * padded + at), decayed_key, held[i]);
    }
    const Quad updates = (read<Quad>(values) - sum_each(held[0], held[1], held[2], held[3])) * betas_[row];
    for (int64_t at = 0; at < padded; at += kLanes) {
      const Floats queries = load(query + at), keys = load(key + at), decays = load(decay + at);
      ASCUA_UNROLL for (int i = 0; i < kBand; ++i) {
        const Floats state = fma(splat(updates[i]), keys, load(band + i * padded + at) * decays);
        store(band + i * padded + at, state);
        seen[i] = fma(state, queries, seen[i]);
      }
    }
    const Quad results = sum_each(seen[0], seen[1], seen[2], seen[3]);
    std::memcpy(values, &results, sizeof results);
  }

  const Rows& rows_;
  const int64_t head_, dim_, heads_, padded_;
  FloatArray state_, queries_, keys_, values_, decays_;
  float betas_[kRows];
};

inline void advance(ffi::ThreadPool& threads, Operands operands) {
  const auto out = operands.next_result();
  const auto states = operands.next<ffi::Buffer<ffi::F32, 5>>();  // the second result too
  const int64_t layer = operands.next_scalar<ffi::S32>(), dim = operands.next_scalar<ffi::S32>();
  const auto queries = operands.next(), keys = operands.next(), values = operands.next(), log_decays = operands.next();
  const auto betas = operands.next<ffi::BufferR2<ffi::F32>>();
  const auto starts = operands.next<ffi::BufferR1<ffi::S32>>(), sources = operands.next<ffi::BufferR1<ffi::S32>>();
  const auto stops = operands.next<ffi::BufferR2<ffi::S32>>(), targets = operands.next<ffi::BufferR2<ffi::S32>>();

  const auto shape = states.dimensions();
  const int64_t count = betas.dimensions()[0], heads = betas.dimensions()[1], width = shape[4];
  const int64_t runs = sources.element_count();
  for (const auto& each : {queries, keys, values, log_decays}) {
    require(is_float(each), "rows must be bfloat16 or float32");
    require(each.dimensions() == out.dimensions(), "queries, keys, values and decays must have one shape");
  }
  require(out.dimensions()[0] == count && out.dimensions()[1] == heads, "the betas must match the rows");
  require(shape[2] == heads && shape[3] == width && dim <= width, "the states must match the rows");
  require(dim <= out.dimensions()[2] && out.dimensions()[2] % kLanes == 0, "the rows must match the heads");
  require(within(layer, shape[0]), "the layer is outside the states");
  require(starts.element_count() == runs + 1, "the starts must match the sources");
  require(stops.element_count() == 2 * runs && targets.element_count() == 2 * runs, "a run has two stops and targets");

  struct Run {
    int64_t edges[4], source, targets[2];
  };
  std::vector<Run> taken;
  for (int64_t index = 0; index < runs; ++index) {
    const int32_t *start = starts.typed_data() + index, *stop = stops.typed_data() + 2 * index;
    const int32_t* target = targets.typed_data() + 2 * index;
    const int64_t first = start[0], source = sources.typed_data()[index];
    const Run run{{first, first + stop[0], first + stop[1], start[1]}, source, {target[0], target[1]}};
    if (first == start[1] && target[0] < 0 && target[1] < 0) continue;
    require(0 <= first && start[1] <= count, "a run is outside the rows");
    require(std::is_sorted(run.edges, run.edges + 4), "a run's stops must ascend, from 0 to its length");
    require(std::max<int64_t>({source, target[0], target[1]}) < shape[1], "a source or target is outside the states");
    taken.push_back(run);
  }

  const Rows rows{queries, keys, values, log_decays, betas.typed_data(), out};
  parallel_for(threads, taken.size() * heads, [&](int64_t task) {
    const Run& run = taken[task / heads];
    const auto state = [&](int64_t index) {
      return states.typed_data() + ((layer * shape[1] + index) * heads + task % heads) * width * width;
    };
    Head head(rows, task % heads, dim);
    if (run.source >= 0) head.read_state(state(run.source), width);
    for (int leg = 0; leg < 3; ++leg) {
      head.advance(run.edges[leg], run.edges[leg + 1]);
      if (leg < 2 && run.targets[leg] >= 0) head.write_state(state(run.targets[leg]), width);
    }
  });
}

}  // namespace ascua::delta
