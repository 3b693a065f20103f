// Where a key and its value lie: in one contiguous run, or in a pool of pages.
#pragma once

#include "kernels/attention/core/sequence.cuh"
#include "kernels/attention/keys/gather.cuh"
#include "kernels/sm80/tile.cuh"

namespace jax_fused {

// The caches that a kernel is built for. The last two take float8, and kAny is kEither beside that.
enum class Cache { kContiguous, kEither, kPaged, kAny };

template <Cache kCache>
JF_DEVICE bool is_paged(const AttentionInputs& inputs) {
  if (kCache == Cache::kEither || kCache == Cache::kAny) return inputs.pages.tables.data != nullptr;
  return kCache == Cache::kPaged;
}

// The keys of one key head of one sequence.
struct KeySource {
  const int* table;
  int head;
  int first_key_token;  // of the sequence or of its pool, like the next
  int first_value_token;
  Span seen;  // No other key is read, and neither is the id of its page.

  template <Cache kCache>
  static JF_DEVICE KeySource of(const AttentionInputs& inputs, const Sequence& sequence, int head,
                                Span seen) {
    const Pages& pages = inputs.pages;
    const int batch = sequence.batch, tables = greater(inputs.sequences - 1, 1);
    const auto first_in = [&](const HeadsOperand& array) {
      const int entry = array.batch(batch) * (is_paged<kCache>(inputs) ? pages.count : 1);
      return array.layout.token(entry, sequence.keys.start);
    };
    return {static_cast<const int*>(pages.tables.data) +
                (int64_t{pages.tables.batch(batch)} * tables + sequence.index) * pages.width,
            head, first_in(inputs.key), first_in(inputs.value), seen};
  }

  // Contiguous keys or values, from `key` on.
  template <typename T, bool kValues>
  JF_DEVICE sm80::StridedRows<T> from(const AttentionInputs& inputs, int key) const {
    const HeadsOperand& array = kValues ? inputs.value : inputs.key;
    const uint32_t token = (kValues ? first_value_token : first_key_token) + key;
    return {static_cast<const T*>(array.data),
            kValues ? inputs.shape.value_size : inputs.shape.head_size,
            array.layout.row_in_slot(token, head), static_cast<uint32_t>(array.layout.token_rows),
            seen.end - key};
  }
};

// Making one starts the look-up of its page, so make it a step before its use.
template <typename Input, Cache kCache>
class KeyPlace {
 public:
  static constexpr bool kMayMiss = kCache != Cache::kContiguous;

  static JF_DEVICE bool is_float8(const AttentionInputs& inputs) {
    return kCache >= Cache::kPaged && kIsHalf<Input> && inputs.key.dtype == DType::kF8E4M3;
  }

  static JF_DEVICE bool is_scaled(const AttentionInputs& inputs) {
    return kCache >= Cache::kPaged && kIsHalf<Input> && inputs.pages.key_scales != nullptr;
  }

  KeyPlace() = default;

  JF_DEVICE KeyPlace(const AttentionInputs& inputs, const KeySource& source, int key) {
    if (!source.seen.holds(key, 1)) return;
    slot_ = key;
    if (!is_paged<kCache>(inputs)) return;
    slot_ = inputs.pages.size.take_remainder(key);
    if (key < inputs.pages.width) page_ = __ldg(source.table + key);
  }

  // Whether its entry of the table names no page, or the table ends before it. It loads as zeros.
  JF_DEVICE bool is_missing(const AttentionInputs& inputs) const {
    return is_paged<kCache>(inputs) && slot_ >= 0 && !inputs.pages.has(page_);
  }

  // Its coordinate in the RowLayout of the keys or of the values. Negative for zeros.
  template <bool kValues>
  JF_DEVICE int token(const AttentionInputs& inputs, const KeySource& source) const {
    const int first = kValues ? source.first_value_token : source.first_key_token;
    if (!is_paged<kCache>(inputs)) return slot_ >= 0 ? first + slot_ : kNoRow;
    return inputs.pages.has(page_) ? first + inputs.key.layout.token(page_, slot_) : kNoRow;
  }

  template <bool kValues>
  JF_DEVICE SourceRows rows(const AttentionInputs& inputs, const KeySource& source) const {
    const AttentionShape& shape = inputs.shape;
    const int entry_bytes = is_float8(inputs) ? 1 : sizeof(Input);
    const HeadsOperand& array = kValues ? inputs.value : inputs.key;
    const int own = token<kValues>(inputs, source);
    return {static_cast<const char*>(array.data),
            static_cast<uint32_t>((kValues ? inputs.value_stride : shape.head_size) * entry_bytes),
            (kValues ? shape.value_size : shape.head_size) * entry_bytes,
            own < 0 ? own : array.layout.row_in_slot(own, source.head),
            kValues ? inputs.pages.value_scales : inputs.pages.key_scales};
  }

 private:
  // A box of the TMA that starts here lies wholly before the pool.
  static constexpr int kNoRow = -1024;

  int page_ = -1;
  int slot_ = -1;
};

}  // namespace jax_fused
