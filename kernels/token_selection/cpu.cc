// Token selection: a running top-k, a page's worth of keys at a time. Each of a row's heads has a lane.
#include "../native/lanes.h"
#include "../native/split.h"

namespace ascua::selection {

constexpr int kSpanRows = 8;  // that share the work of expanding keys

// The best `top` tokens so far. Up to as many again gather before it drops the worst, so a token takes constant time.
class Shortlist {
 public:
  explicit Shortlist(size_t top) : top_(top) {}

  // A rank is the score's bits, made to sort as the score does, and then the position, reversed to favour the earliest.
  void add(float score, int position) {
    const uint32_t bits = score == 0 ? 0 : read<uint32_t>(&score);  // -0 ties with 0
    add(uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(position));
  }

  void merge(const Shortlist& other) {
    for (const uint64_t rank : other.ranks_) add(rank);
  }

  // Ascending, so that the order does not depend on how the context was split, and attention reads memory in order.
  std::vector<int> positions() {
    trim();
    std::vector<int> positions;
    for (const uint64_t rank : ranks_) positions.push_back(~uint32_t(rank));
    std::sort(positions.begin(), positions.end());
    return positions;
  }

 private:
  void add(uint64_t rank) {
    if (rank <= best_dropped_) return;
    ranks_.push_back(rank);
    if (ranks_.size() > 2 * top_) trim();
  }

  void trim() {
    if (ranks_.size() <= top_) return;
    std::nth_element(ranks_.begin(), ranks_.begin() + top_, ranks_.end(), std::greater());
    best_dropped_ = ranks_[top_];
    ranks_.resize(top_);
  }

  size_t top_;
  uint64_t best_dropped_ = 0;
  std::vector<uint64_t> ranks_;
};

struct Shortlists {
  std::vector<Shortlist> rows;

  void merge(const Shortlists& other) {
    for (size_t row = 0; row < rows.size(); ++row) rows[row].merge(other.rows[row]);
  }
};

// One row's heads.
class Scorer {
 public:
  Scorer(const ffi::AnyBuffer& in, const float* weights, int64_t row)
      : queries_(in.dimensions()[1], in.dimensions()[2]), weights_(in.dimensions()[1]) {
    for (int64_t head = 0, heads = in.dimensions()[1]; head < heads; ++head) {
      queries_.read_query(head, in, row * heads + head, 1);
      *weights_.from(head) = weights[row * heads + head];
    }
  }

  // Adds the first `tokens` of keys [kPage, dim], which start at `position`.
  void score(const float* keys, int position, int tokens, Shortlist& best) const {
    Floats scores[kPage] = {};  // still to be summed across lanes
    queries_.each_band([&](int first, auto width) {
      Floats products[kPage][width];
      queries_.multiply(first, keys, tokens, products);
      for (int vector = 0; vector < width; ++vector) {
        const Floats weights = load(weights_.from((first + vector) * kLanes));
        for (int token = 0; token < tokens; ++token) {
          scores[token] = fma(max(Floats{}, products[token][vector]), weights, scores[token]);
        }
      }
    });
    for (int token = 0; token < tokens; ++token) best.add(sum(scores[token]), position + token);
  }

 private:
  Lanes queries_;
  FloatArray weights_;
};

inline void select(ffi::ThreadPool& threads, Operands operands) {
  const auto out = operands.next_result();
  const auto in = operands.next();
  const auto weights = operands.next<ffi::BufferR2<ffi::F32>>();
  const Pages pages(operands, /*pooled=*/true);
  const int64_t tokens = in.dimensions()[0], heads = in.dimensions()[1], dim = in.dimensions()[2];
  const int64_t top = out.dimensions()[1];
  require(is_float(in), "queries must be bfloat16 or float32");
  require(pages.dim == dim && pages.blocks == 1, "the pages must match the queries");
  require(weights.dimensions()[0] == tokens && weights.dimensions()[1] == heads, "the weights must match the queries");

  // From here on, a position counts keys. A key is visible once its pool of tokens is complete.
  const int page_rows = pages.rows, pool = kPage / page_rows;
  const auto place = [&](const Sequence& sequence, int position) {
    return int64_t(sequence.table[position / page_rows]) * page_rows + position % page_rows;
  };
  const auto visible = [&](const Sequence& sequence, int row) {
    return int(sequence.length - sequence.rows + row + 1) / pool;
  };

  // A row that sees no more than `top` keys takes them all, unscored.
  std::vector<Sequence> sequences = read_batch(operands, tokens, pages);
  for (Sequence& sequence : sequences) {
    for (; sequence.rows && visible(sequence, 0) <= top; ++sequence.first_row, --sequence.rows) {
      int32_t* places = out.typed_data<int32_t>() + sequence.first_row * top;
      for (int position = 0; position < visible(sequence, 0); ++position) places[position] = place(sequence, position);
    }
  }

  const auto scan = [&](const Span& span, int first_token, int end_token) {
    const int begin = first_token / pool, end = end_token / pool;
    std::vector<Scorer> scorers;
    for (int row = 0; row < span.count; ++row) scorers.emplace_back(in, weights.typed_data(), span.row(row));
    Shortlists best{std::vector(span.count, Shortlist(top))};
    FloatArray keys(kPage * dim);
    for (int position = begin; position < end; position += kPage) {
      const int count = std::min(kPage, end - position);
      for (int key = 0; key < count; ++key) pages.expand(place(span.sequence, position + key), keys.from(key * dim));
      for (int row = 0; row < span.count; ++row) {
        const int seen = std::min(count, visible(span.sequence, span.first + row) - position);
        scorers[row].score(keys.from(0), position, seen, best.rows[row]);
      }
    }
    return best;
  };
  const auto finish = [&](const Span& span, Shortlists& best) {
    for (int row = 0; row < span.count; ++row) {
      int32_t* places = out.typed_data<int32_t>() + span.row(row) * top;
      for (const int position : best.rows[row].positions()) *places++ = place(span.sequence, position);
    }
  };
  scan_contexts(threads, cut_into_spans(sequences, 1, kSpanRows), scan, finish);
}

}  // namespace ascua::selection
