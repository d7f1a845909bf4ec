// Shares spans among threads. One with much of the work, such as a lone sequence's decode, is split along its context.
#pragma once

#include <optional>

#include "batch.h"
#include "parallel.h"

namespace ascua {

constexpr int kPartTokens = 2 * kPage;  // any fewer would not repay starting a part and merging it

// scan(span, begin, end) summarises a range of positions in a value that has merge(later), and finish(span, value) gets
// the whole context's. At most four values for each thread wait to be merged, however large the batch.
template <typename Scan, typename Finish>
void scan_contexts(ffi::ThreadPool& threads, const std::vector<Span>& spans, Scan scan, Finish finish) {
  struct Part {
    int64_t span;
    int number, count;  // among the span's parts
    std::optional<decltype(scan(spans[0], 0, 0))> value;
  };
  const auto work = [](const Span& span) { return int64_t(span.count) * span.length(); };
  int64_t all_work = 0;
  for (const Span& span : spans) all_work += work(span);
  const int64_t share = ceil_div(all_work, 2 * std::max<int64_t>(1, threads.num_threads()));

  std::vector<Part> parts;
  for (int64_t span = 0; span < int64_t(spans.size()); ++span) {
    const int count = std::min(ceil_div(work(spans[span]), share), ceil_div(spans[span].length(), kPartTokens));
    for (int number = 0; number < count; ++number) parts.push_back({span, number, count, std::nullopt});
  }

  std::vector<std::atomic<int>> scanned(spans.size());
  parallel_for(threads, parts.size(), [&](int64_t task) {
    Part& part = parts[task];
    const Span& span = spans[part.span];
    const int64_t length = span.length();
    part.value.emplace(scan(span, length * part.number / part.count, length * (part.number + 1) / part.count));
    if (++scanned[part.span] < part.count) return;
    // Whoever ends last merges, always in the context's order, so that timing never changes a result.
    Part* const all = &part - part.number;
    for (int number = 1; number < part.count; ++number) all[0].value->merge(*all[number].value);
    finish(span, *all[0].value);
    for (int number = 0; number < part.count; ++number) all[number].value.reset();
  });
}

}  // namespace ascua
