// From XLA's buffers to the kernels' operands. An empty buffer stands for one that wasn't given.
#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "handlers/registry.h"
#include "kernels/common/modules.h"
#include "kernels/common/operand.h"
#include "xla/ffi/api/ffi.h"

namespace jax_fused {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<ffi::AnyBuffer>;
using Dims = Buffer::Dimensions;
using DTypes = std::initializer_list<DType>;

// The binding of a function that takes the stream, `kInputs` buffers and `kResults` results.
template <int kInputs, int kResults, typename Binding>
auto with_buffers(Binding&& binding) {
  if constexpr (kInputs > 0) {
    return with_buffers<kInputs - 1, kResults>(std::move(binding).template Arg<Buffer>());
  } else if constexpr (kResults > 1) {
    return with_buffers<0, kResults - 1>(std::move(binding).template Ret<Buffer>());
  } else {
    return std::move(binding).template Ret<Buffer>();
  }
}

template <int kInputs, int kResults>
auto bind_buffers() {
  return with_buffers<kInputs, kResults>(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>());
}

// Loads the modules, and the call's program if it has one.
ffi::Error load_kernels(std::initializer_list<Module> modules, ffi::Dictionary attributes);

// XLA runs this stage on every device, and waits for them all, before it starts any collective.
template <Module... kModules>
XLA_FFI_Handler* module_loader() {
  static constexpr auto load =
      +[](ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes) {
        return load_kernels({kModules...}, attributes);
      };
  XLA_FFI_DEFINE_HANDLER(handler, load,
                         ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs(),
                         {ffi::Traits::kCmdBufferCompatible});
  return handler;
}

// No handler allocates or synchronises, so CUDA graphs can hold them all.
#define JF_DEFINE_HANDLER(name, initialize, ...)                                               \
  [[maybe_unused]] static const bool name##_is_registered = [] {                               \
    XLA_FFI_DEFINE_HANDLER(execute, name, (__VA_ARGS__), {ffi::Traits::kCmdBufferCompatible}); \
    handlers().push_back({"jax_fused_" #name, initialize, execute, kIsMigration});             \
    return true;                                                                               \
  }();

inline bool is_given(const Buffer& buffer) { return buffer.element_count() != 0; }

inline int64_t product(Dims dims) {
  int64_t size = 1;
  for (const int64_t dim : dims) size *= dim;
  return size;
}

inline DType compute_dtype(DType dtype) { return dtype == DType::kF64 ? dtype : DType::kF32; }

// Reads one call's buffers and keeps the first fault. The Python layer has checked the user's
// arguments already; this keeps a malformed program from reaching memory that isn't its own.
class Call {
 public:
  explicit Call(const char* name) : name_(name) {}

  // `subject` goes at the end of the message.
  bool require(bool holds, const char* fault, std::string_view subject = "") {
    if (!holds && fault_.empty()) fault_.append(fault).append(subject);
    return holds;
  }

  DType dtype(const Buffer& buffer, DTypes allowed);

  // The last `count` axes, and those before them. Too few axes are a fault, and read as ones.
  Dims trailing(const Buffer& buffer, size_t count);
  Dims leading(const Buffer& buffer, size_t trailing_count);

  BroadcastIndex broadcast(Dims own, Dims full);

  // An operand whose first axes broadcast to `batch`, followed by `trailing_count` others.
  BatchOperand operand(const Buffer& buffer, Dims batch, size_t trailing_count, DTypes allowed);

  // An operand that broadcasts to [*batch, heads, queries, keys].
  RowsOperand table(const Buffer& buffer, Dims batch, const RowsShape& shape, DTypes allowed);

  bool has_fault() const { return !fault_.empty(); }
  ffi::Error fault() const;

  template <typename Launcher, typename Params>
  ffi::Error launch(Launcher launcher, const Params& params, cudaStream_t stream) const {
    return has_fault() ? fault() : outcome(launcher(params, stream));
  }

 private:
  ffi::Error outcome(cudaError_t status) const;

  const char* name_;
  std::string fault_;
};

}  // namespace jax_fused
