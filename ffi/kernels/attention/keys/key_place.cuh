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
  int first_key_row;  // of the sequence or of its pool, like the next
  int first_value_row;
  Span seen;  // No other key is read, and neither is the id of its page.

  template <Cache kCache>
  static JF_DEVICE KeySource of(const AttentionInputs& inputs, const Sequence& sequence, int head,
                                Span seen) {
    const Pages& pages = inputs.pages;
    const int batch = sequence.batch, tables = greater(inputs.sequences - 1, 1);
    const int rows =
        is_paged<kCache>(inputs) ? pages.count * pages.size.value<int>() : inputs.shape.keys;
    return {static_cast<const int*>(pages.tables.data) +
                (int64_t{pages.tables.batch(batch)} * tables + sequence.index) * pages.width,
            head, inputs.key.batch(batch) * rows + sequence.keys.start,
            inputs.value.batch(batch) * rows + sequence.keys.start, seen};
  }

  // Contiguous keys or values, from `key` on.
  template <typename T, bool kValues>
  JF_DEVICE sm80::StridedRows<T> from(const AttentionInputs& inputs, int key) const {
    const uint32_t heads = inputs.shape.key_heads;
    return {static_cast<const T*>((kValues ? inputs.value : inputs.key).data),
            kValues ? inputs.shape.value_size : inputs.shape.head_size,
            ((kValues ? first_value_row : first_key_row) + key) * heads + head, heads,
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

  // Among the rows of the keys or of the values, which have all key heads. Negative for zeros.
  template <bool kValues>
  JF_DEVICE int row(const AttentionInputs& inputs, const KeySource& source) const {
    const int first = kValues ? source.first_value_row : source.first_key_row;
    if (!is_paged<kCache>(inputs)) return slot_ >= 0 ? first + slot_ : kNoRow;
    return inputs.pages.has(page_) ? first + page_ * inputs.pages.size.value<int>() + slot_
                                   : kNoRow;
  }

  template <bool kValues>
  JF_DEVICE SourceRows rows(const AttentionInputs& inputs, const KeySource& source) const {
    const AttentionShape& shape = inputs.shape;
    const int entry_bytes = is_float8(inputs) ? 1 : sizeof(Input);
    const int own = row<kValues>(inputs, source);
    return {static_cast<const char*>((kValues ? inputs.value : inputs.key).data),
            static_cast<uint32_t>((kValues ? inputs.value_stride : shape.head_size) * entry_bytes),
            (kValues ? shape.value_size : shape.head_size) * entry_bytes,
            own < 0 ? own : own * shape.key_heads + source.head};
  }

 private:
  // A box of the TMA that starts here lies wholly before the pool.
  static constexpr int kNoRow = -1024;

  int page_ = -1;
  int slot_ = -1;
};

}  // namespace jax_fused
