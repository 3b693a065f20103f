#include "handlers/named_call.h"

#include <algorithm>

namespace jax_fused {
namespace {

#define JF_STRING(name) #name,
constexpr std::string_view kOperandNames[] = {JF_ATTENTION_OPERANDS(JF_STRING)};
constexpr std::string_view kResultNames[] = {JF_ATTENTION_RESULTS(JF_STRING)};
#undef JF_STRING

// A newer release may have exported the program.
constexpr char kUnknown[] = "this release of jax_fused doesn't know the name ";

}  // namespace

NamedCall::NamedCall(const char* name, ffi::RemainingArgs operands, ffi::RemainingRets results,
                     ffi::Dictionary attributes)
    : Call(name), given_operands_(operands), given_results_(results) {
  read_attributes(attributes);
  if (!attributes_.operands.empty()) sort_buffers();
}

void NamedCall::sort_buffers() {
  sort(
      attributes_.operands, kOperandNames, given_operands_.size(),
      [&](size_t i) -> std::optional<Buffer> {
        const auto buffer = given_operands_.get<Buffer>(i);
        return buffer.has_value() ? std::optional(*buffer) : std::nullopt;
      },
      operands_);
  sort(
      attributes_.results, kResultNames, given_results_.size(),
      [&](size_t i) -> std::optional<Buffer> {
        auto buffer = given_results_.get<Buffer>(i);
        return buffer.has_value() ? std::optional(**buffer) : std::nullopt;
      },
      results_);
}

void NamedCall::read_attributes(ffi::Dictionary given) {
  for (auto entry = given.begin(); entry != given.end(); ++entry) {
#define JF_READ(name, type, otherwise)                                           \
  if (*entry == #name) {                                                         \
    const auto value = given.get<type>(*entry);                                  \
    if (require(value.has_value(), "the wrong type for the attribute ", *entry)) \
      attributes_.name = *value;                                                 \
    continue;                                                                    \
  }
#define JF_READ_TEXT(name) JF_READ(name, std::string_view, "")
    JF_ATTENTION_OPTIONS(JF_READ)
    JF_HANDLER_OPTIONS(JF_READ)
    JF_ATTENTION_TEXTS(JF_READ_TEXT)
#undef JF_READ_TEXT
#undef JF_READ
    require(false, kUnknown, *entry);
  }
}

template <size_t kCount, typename Get>
void NamedCall::sort(std::string_view names, const std::string_view (&known)[kCount], size_t count,
                     Get get, Slot* slots) {
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const size_t index = std::find(known, known + kCount, name) - known;
    const std::optional<Buffer> buffer = get(i);
    if (!require(buffer && !name.empty(), "a buffer has no name") ||
        !require(index < kCount, kUnknown, name))
      return;
    if (name.substr(0, 5) == "rule_" || name == "earlier_results") {
      slots[index].list.push_back(*buffer);
    } else if (require(!slots[index].buffer, "two buffers have the name ", name) &&
               is_given(*buffer)) {
      slots[index].buffer = buffer;
    }
  }
  require(names.empty(), "there is no buffer for ", names);
}

void NamedCall::require_all_read() {
  const auto check = [&](const auto& slots, const std::string_view* names) {
    for (const Slot& own : slots)
      require(own.is_read || (!own.buffer && own.list.empty()), "this handler doesn't take ",
              names[&own - slots]);
  };
  check(operands_, kOperandNames);
  check(results_, kResultNames);
}

Buffer NamedCall::empty() {
  static int64_t none = 0;
  static XLA_FFI_Buffer buffer = {
      XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_U8, nullptr, 1, &none};
  return Buffer(&buffer);
}

}  // namespace jax_fused
