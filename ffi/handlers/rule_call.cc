#include "handlers/rule_call.h"

#include <exception>

#include "kernels/common/per_device.h"

namespace jax_fused {
namespace {

ProgramResolver resolve;

cudaError_t load(std::string_view digest, std::string_view program) {
  int device, major, minor;
  JF_RETURN_IF_ERROR(cudaGetDevice(&device));
  JF_RETURN_IF_ERROR(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  JF_RETURN_IF_ERROR(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return load_compiled(digest, resolve(program, major, minor));
}

// A rule's array is [batch or 1, heads or 1, length].
RuleRows rows_of(NamedCall& call, const Buffer& buffer, const AttentionShape& shape) {
  const Dims dims = call.trailing(buffer, 3);
  call.require((dims[0] == 1 || dims[0] == shape.batch) &&
                   (dims[1] == 1 || dims[1] == shape.heads) && dims[2] <= INT32_MAX / 2,
               "a rule's array has the wrong shape");
  return {static_cast<int>(dims[0] == 1 ? 0 : dims[1]), dims[1] == 1 ? 0 : 1};
}

}  // namespace

void set_program_resolver(ProgramResolver resolver) { resolve = std::move(resolver); }

ffi::Error load_program(ffi::Dictionary attributes) {
  if (!attributes.contains("digest")) return ffi::Error::Success();
  const auto digest = attributes.get<std::string_view>("digest");
  const auto program = attributes.get<std::string_view>("program");
  if (!digest.has_value() || !program.has_value())
    return ffi::Error::InvalidArgument("jax_fused: a digest needs its program");
  if (find_compiled(*digest)) return ffi::Error::Success();
  const std::string failure = "jax_fused could not load a rule's kernel: ";
  try {
    const cudaError_t status = load(*digest, *program);
    return status == cudaSuccess ? ffi::Error::Success()
                                 : ffi::Error::Internal(failure + cudaGetErrorString(status));
  } catch (const std::exception& error) {
    return ffi::Error::Internal(failure + error.what());
  }
}

std::optional<RuleKernel> read_rule(NamedCall& call, const AttentionShape& shape) {
  const Attributes& attributes = call.attributes();
  if (attributes.digest.empty()) {
    call.require(!attributes.has_score_rule && !attributes.has_mask_rule, "a rule has no program");
    return std::nullopt;
  }
  const std::optional<CompiledKernel> compiled = find_compiled(attributes.digest);
  const auto &arrays = call.list(Operand::rule_arrays), &ranges = call.list(Operand::rule_ranges);
  const auto& gradients = call.list(Output::rule_gradients);
  if (!call.require(compiled.has_value(), "the rule's kernel was not loaded") ||
      !call.require(arrays.size() <= RuleOperands::kCapacity &&
                        greater(ranges.size(), gradients.size()) <= arrays.size(),
                    "a rule has too many arrays"))
    return std::nullopt;
  RuleKernel rule = {*compiled, {}};
  for (size_t i = 0; i < arrays.size(); ++i) {
    RuleOperand& operand = rule.operands.each[i];
    operand.data = arrays[i].untyped_data();
    operand.rows = rows_of(call, arrays[i], shape);
    operand.length = call.trailing(arrays[i], 1)[0];
    if (i < ranges.size() && is_given(ranges[i])) {
      call.require(ranges[i].size_bytes() * kMapTile == 2 * arrays[i].size_bytes(),
                   "a rule's ranges don't match its vector");
      operand.ranges = ranges[i].untyped_data();
    }
    if (i < gradients.size() && is_given(gradients[i])) {
      call.dtype(gradients[i], {DType::kF32});
      call.require(call.trailing(gradients[i], 1)[0] == operand.length,
                   "a rule's gradient doesn't match its array");
      operand.gradient = static_cast<float*>(gradients[i].untyped_data());
      operand.gradient_rows = rows_of(call, gradients[i], shape);
    }
  }
  return rule;
}

cudaError_t zero_rule_gradients(NamedCall& call, cudaStream_t stream) {
  for (const Buffer& gradient : call.list(Output::rule_gradients)) {
    if (is_given(gradient))
      JF_RETURN_IF_ERROR(
          cudaMemsetAsync(gradient.untyped_data(), 0, gradient.size_bytes(), stream));
  }
  return cudaSuccess;
}

}  // namespace jax_fused
