// Sorts the buffers and attributes of an attention call by their names.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "handlers/attention_names.h"
#include "handlers/buffers.h"
#include "kernels/attention/core/options.h"

namespace jax_fused {

#define JF_ENUMERATOR(name) name,
enum class Operand { JF_ATTENTION_OPERANDS(JF_ENUMERATOR) kCount };
enum class Output { JF_ATTENTION_RESULTS(JF_ENUMERATOR) kCount };
#undef JF_ENUMERATOR

struct Attributes : AttentionOptions {
#define JF_FIELD(name, type, otherwise) type name = otherwise;
  JF_HANDLER_OPTIONS(JF_FIELD)
#undef JF_FIELD
#define JF_FIELD(name) std::string_view name;
  JF_ATTENTION_TEXTS(JF_FIELD)
#undef JF_FIELD
};

// The binding of a handler whose calls name their buffers.
inline auto bind_by_name() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

class NamedCall : public Call {
 public:
  NamedCall(const char* name, ffi::RemainingArgs operands, ffi::RemainingRets results,
            ffi::Dictionary attributes);

  Attributes& attributes() { return attributes_; }

  // By the names in the attributes. A call that comes with those has done this already.
  void sort_buffers();

  void drop(Operand name) { slot(name) = {}; }

  // One that the call doesn't have is empty.
  template <typename Name>
  Buffer operator[](Name name) {
    Slot& own = slot(name);
    own.is_read = true;
    return own.buffer.value_or(empty());
  }

  template <typename Name>
  bool has(Name name) {
    return slot(name).buffer.has_value();
  }

  template <typename Name>
  const std::vector<Buffer>& list(Name name) {
    Slot& own = slot(name);
    own.is_read = true;
    return own.list;
  }

  // A buffer that nothing has read would be an option that is silently ignored.
  void require_all_read();

 private:
  struct Slot {
    std::optional<Buffer> buffer;
    std::vector<Buffer> list;
    bool is_read = false;
  };

  static Buffer empty();
  Slot& slot(Operand name) { return operands_[static_cast<int>(name)]; }
  Slot& slot(Output name) { return results_[static_cast<int>(name)]; }
  void read_attributes(ffi::Dictionary given);

  template <size_t kCount, typename Get>
  void sort(std::string_view names, const std::string_view (&known)[kCount], size_t count, Get get,
            Slot* slots);

  ffi::RemainingArgs given_operands_;
  ffi::RemainingRets given_results_;
  Slot operands_[static_cast<int>(Operand::kCount)];
  Slot results_[static_cast<int>(Output::kCount)];
  Attributes attributes_;
};

}  // namespace jax_fused
