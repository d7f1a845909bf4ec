// How XLA calls a kernel that has one result, and how the kernel refuses its operands.
#pragma once

#include "xla/ffi/api/ffi.h"

namespace ascua {

namespace ffi = xla::ffi;

struct Refusal {
  const char* reason;
};

// Not for use inside a parallel loop, whose other tasks would outlive the kernel.
inline void require(bool condition, const char* reason) {
  if (!condition) throw Refusal{reason};
}

inline bool within(int64_t index, int64_t size) { return 0 <= index && index < size; }

// Taken in the order in which Python passed them.
class Operands {
 public:
  explicit Operands(ffi::RemainingArgs all) : all_(all) {}

  template <typename Buffer = ffi::AnyBuffer>
  Buffer next() {
    auto buffer = all_.get<Buffer>(taken_++);
    require(buffer.has_value(), "an operand is missing, or has the wrong type or rank");
    return buffer.value();
  }

  template <ffi::DataType Type>
  auto next_scalar() {
    return *next<ffi::BufferR0<Type>>().typed_data();
  }

 private:
  ffi::RemainingArgs all_;
  size_t taken_ = 0;
};

using Kernel = void(ffi::ThreadPool& threads, Operands operands, ffi::AnyBuffer out);

template <Kernel kernel>
ffi::Error run_or_refuse(ffi::ThreadPool threads, ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> out) {
  try {
    kernel(threads, Operands(operands), *out);
    return ffi::Error::Success();
  } catch (const Refusal& refusal) {
    return ffi::Error::InvalidArgument(refusal.reason);
  }
}

template <Kernel kernel>
XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  XLA_FFI_DEFINE_HANDLER(kHandler, run_or_refuse<kernel>,
                         ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().Ret<ffi::AnyBuffer>());
  return kHandler(frame);
}

}  // namespace ascua
