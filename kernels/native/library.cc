// The library is one translation unit, because XLA's header takes about as long to compile as a kernel does.
#include "../delta_rule/cpu.cc"
#include "../grouped_matmul/cpu.cc"
#include "../latent_attention/cpu.cc"
#include "../page_rounding/cpu.cc"
#include "../paged_attention/cpu.cc"
#include "../sparse_attention/cpu.cc"
#include "../token_selection/cpu.cc"

using namespace ascua;

#pragma GCC visibility push(default)

extern "C" const char* instruction_set() { return kIsa; }
extern "C" XLA_FFI_Error* grouped_matmul(XLA_FFI_CallFrame* frame) { return matmul::kHandler(frame); }
extern "C" XLA_FFI_Error* paged_attention(XLA_FFI_CallFrame* frame) { return handle<paged::attend>(frame); }
extern "C" XLA_FFI_Error* latent_attention(XLA_FFI_CallFrame* frame) { return handle<latent::attend>(frame); }
extern "C" XLA_FFI_Error* sparse_attention(XLA_FFI_CallFrame* frame) { return handle<sparse::attend>(frame); }
extern "C" XLA_FFI_Error* token_selection(XLA_FFI_CallFrame* frame) { return handle<selection::select>(frame); }
extern "C" XLA_FFI_Error* round_pages(XLA_FFI_CallFrame* frame) { return handle<rounding::round_pages>(frame); }
extern "C" XLA_FFI_Error* delta_rule(XLA_FFI_CallFrame* frame) { return handle<delta::advance>(frame); }

#pragma GCC visibility pop
