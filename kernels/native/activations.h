// XLA's buffers of activations, which are bf16 or float32. Indices count elements.
#pragma once

#include "vectors.h"
#include "xla/ffi/api/ffi.h"

namespace ascua {

namespace ffi = xla::ffi;

inline bool is_float(const ffi::AnyBuffer& buffer) {
  return buffer.element_type() == ffi::F32 || buffer.element_type() == ffi::BF16;
}

inline Floats load(const ffi::AnyBuffer& buffer, int64_t index) {
  if (buffer.element_type() == ffi::F32) return load(buffer.typed_data<float>() + index);
  return load(buffer.reinterpret_data<Bf16>() + index);
}

inline void store(const ffi::AnyBuffer& buffer, int64_t index, Floats values) {
  if (buffer.element_type() == ffi::F32) return store(buffer.typed_data<float>() + index, values);
  store(buffer.reinterpret_data<Bf16>() + index, values);
}

}  // namespace ascua
